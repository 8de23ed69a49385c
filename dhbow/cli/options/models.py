"""Options that configure a model: its encoder, preprocessing and classifier.

Most default to None, which lets `make_model` select a value for the store's features. "Extracted" in a default refers
to a store that `dhbow extract` wrote.
"""

import click

from dhbow.cli.options.parsing import (
    POSITIVE_INTEGER,
    RegistryOption,
    combine_options,
    parse_integer_or_name,
    parse_names,
)
from dhbow.registry import ENCODERS

_DEFAULT_ENCODER = "hbow; vlad for a network's descriptors"
_ENCODER_HELP = (
    "Encoder: one of {names}. Join names with + to concatenate their vectors, as in hbow+fisher. "
    "A prefix selects one of several descriptor sets, as in dinov2:fisher."
)

encoder_option = click.option(
    "--encoder",
    cls=RegistryOption,
    registry=ENCODERS,
    metavar="NAME",
    show_default=_DEFAULT_ENCODER,
    help=_ENCODER_HELP,
)

encoder_list_option = click.option(
    "--encoder",
    "encoders",
    cls=RegistryOption,
    registry=ENCODERS,
    metavar="NAMES",
    show_default=_DEFAULT_ENCODER,
    callback=parse_names,
    help=f"{_ENCODER_HELP} Separate encoders with commas to compare them.",
)

_preset_option = click.option(
    "--preset",
    type=click.Choice(["hbow-paper", "fast-bow-paper"]),
    show_default="none",
    help="Replace the defaults below with a paper's parameters. Without a preset, some defaults depend on whether the "
    "store was extracted by dhbow or imported. 'dhbow info MODEL' prints the values that were used.",
)

_codebook_options = combine_options(
    click.option(
        "--words",
        "n_words",
        type=POSITIVE_INTEGER,
        metavar="K",
        show_default="extracted stores: up to 2000, or 64 for vlad and fisher, and fewer for a network "
        "or, for those two, with timed labels; "
        "other stores: 1000, 1024 for tree-bow and fast-bow, or 256 for vlad and fisher",
        help="Number of words in the first level, or of Gaussians.",
    ),
    click.option(
        "--levels",
        "n_levels",
        type=POSITIVE_INTEGER,
        metavar="N",
        show_default="2 for extracted stores, otherwise 7",
        help="Number of levels of hbow and fast-hbow.",
    ),
    click.option(
        "--rho", type=float, show_default="1", help="Ratio of each level's number of words to the previous level's."
    ),
    click.option(
        "--max-rows",
        type=POSITIVE_INTEGER,
        metavar="N",
        show_default="1024 per word",
        help="Maximum number of descriptors used to train each codebook.",
    ),
    click.option(
        "--codebooks",
        metavar="FILE",
        show_default="none",
        help="File of precomputed words, or of a Gaussian mixture, to use instead of training them.",
    ),
)

_tree_options = combine_options(
    click.option(
        "--branching",
        type=click.IntRange(min=0),
        metavar="B",
        show_default="2; for fast-hbow, 48 on extracted stores and 32 on others",
        help="Number of branches per tree node. For fast-bow, 0 selects a flat softmax.",
    ),
    click.option(
        "--beam",
        type=POSITIVE_INTEGER,
        metavar="N",
        show_default="1",
        help="Number of paths per descriptor in a tree's beam search.",
    ),
    click.option(
        "--table-size",
        metavar="N",
        callback=parse_integer_or_name,
        show_default="255",
        help="Number of distinct values of a tree's weights: 3 to 256, sqrt or log2.",
    ),
    click.option(
        "--routing",
        type=click.Choice(["auto", "kmeans", "nearest"]),
        show_default="auto",
        help="Training target of a tree's nodes. kmeans is the Fast-BoW paper's method, and nearest suits beam search.",
    ),
    click.option(
        "--regularization",
        type=float,
        show_default="0.05 for kmeans routing, otherwise 0.002",
        help="L2 penalty of each softmax in a tree.",
    ),
    click.option(
        "--assignment",
        type=click.Choice(["hard", "soft"]),
        show_default="hard",
        help="Whether a flat softmax counts the highest-scoring word (hard) or adds all probabilities (soft).",
    ),
)

_vector_options = combine_options(
    click.option(
        "--soft",
        "n_neighbors",
        type=POSITIVE_INTEGER,
        metavar="M",
        show_default="1",
        help="Divide each descriptor's count among its M nearest words, for bow and hbow.",
    ),
    click.option(
        "--sparse/--no-sparse",
        "sparse_output",
        default=None,
        show_default="on for trees with at least 8192 words",
        help="Produce sparse vectors, for histogram encoders.",
    ),
    click.option(
        "--normalization",
        type=click.Choice(["intra", "sub-ssr-l2", "ssr-l2", "l2"]),
        show_default="ssr-l2 for fisher, and for hbow and fast-hbow on extracted stores; otherwise intra",
        help="Normalization of the vectors. sub-ssr-l2 applies only to histograms.",
    ),
    click.option(
        "--pyramid/--no-pyramid",
        default=None,
        show_default="on if the store has positions, except for a network's descriptors and for timed labels",
        help="Encode six space-time cells, which makes vectors six times as long.",
    ),
    click.option(
        "--channels",
        metavar="NAMES",
        callback=parse_names,
        show_default="all for fisher on extracted stores, otherwise none",
        help="Descriptor channels that each get a separate encoder: a list such as hof,mbhx, or all. "
        "With none, one encoder uses all columns.",
    ),
    click.option(
        "--mirror",
        type=click.FloatRange(0, 0.5),
        is_flag=False,
        flag_value=0.5,
        metavar="WEIGHT",
        show_default="1/3 for extracted stores, otherwise 0",
        help="Weight of the horizontally flipped clip in each vector. Without a value, it is 0.5, which makes vectors "
        "invariant to flipping.",
    ),
)

_preprocessing_options = combine_options(
    click.option(
        "--root/--no-root",
        default=None,
        show_default="on for extracted stip features",
        help="Take the signed square root of each descriptor value.",
    ),
    click.option(
        "--unit-length/--no-unit-length",
        default=None,
        show_default="on for a network's descriptors",
        help="L2-normalize each descriptor.",
    ),
    click.option(
        "--pca",
        type=click.IntRange(min=0),
        metavar="N",
        show_default="half the dimensions for extracted stores and for fisher, otherwise 0",
        help="Whiten descriptors with PCA, and keep N dimensions. 0 disables PCA.",
    ),
)

_classifier_options = combine_options(
    click.option(
        "--svm",
        type=click.Choice(["linear", "least-squares", "chi2"]),
        show_default="least-squares for a network's descriptors and for timed labels, otherwise linear",
        help="Type of SVM. least-squares is linear, with the squared loss. chi2 applies only to histograms.",
    ),
    click.option(
        "-C",
        "C",
        type=click.FloatRange(min=0, min_open=True),
        metavar="FLOAT",
        show_default="100",
        help="Inverse regularization strength of the SVM.",
    ),
    click.option(
        "--window",
        type=float,
        metavar="SECONDS",
        show_default="several lengths that suit the timed labels",
        help="Length of the detector's sliding window, for timed labels.",
    ),
    click.option(
        "--label-type",
        type=click.Choice(["clip", "timed"]),
        show_default="the only type in the store",
        help="Type of labels to use. Required if the store has both clip labels and timed labels.",
    ),
)

model_options = combine_options(
    _preset_option,
    _codebook_options,
    _tree_options,
    _vector_options,
    _preprocessing_options,
    _classifier_options,
    click.option("--seed", type=click.IntRange(min=0), metavar="N", default=0, show_default=True, help="Random seed."),
)
