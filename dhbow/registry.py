"""The names of the encoders, extractors and file formats, and of the other classes that a model file may contain.

The command line, `make_model`, `extract`, `import_files` and `load_model` all look classes up here. A file can only
select a registered class by its name; it can never name a module to import. Classes are referenced as "module:Class"
strings, so that listing them imports nothing.
"""

import pkgutil
import re

from dhbow.errors import InputError

_VALID_NAME = re.compile(r"[A-Za-z][\w-]*", re.ASCII)  # "+" and "," join names on the command line


def _format_reference(target: type | str) -> str:
    return target if isinstance(target, str) else f"{target.__module__}:{target.__qualname__}"


def _get_class_name(target: type | str) -> str:
    return re.split(r"[:.]", _format_reference(target))[-1]


class Registry:
    """Maps names to classes.

    Installed packages add entries through `entry_point_group`. Their metadata is read only when all names are listed
    or a name is not found, so built-in classes do not pay for the scan.
    """

    def __init__(self, description: str, entry_point_group: str | None, references: dict[str, str]) -> None:
        self._description = description
        self._unread_group = entry_point_group
        self._targets: dict[str, type | str] = dict(references)

    def _read_entry_points(self) -> None:
        if self._unread_group is None:
            return
        from importlib.metadata import entry_points

        for entry_point in entry_points(group=self._unread_group):
            self._targets.setdefault(entry_point.name, entry_point.value)
        self._unread_group = None

    def register(self, name: str, target: type | str) -> None:
        """Add a class, or a "module:Class" reference. Registering the same reference again replaces its class."""
        if not (isinstance(name, str) and _VALID_NAME.fullmatch(name)):
            raise InputError(f"`{name=}` must start with a letter, and contain only letters, digits, '-' and '_'.")
        reference = _format_reference(target)
        for other_name, other_target in self._targets.items():
            other_reference = _format_reference(other_target)
            # Model files identify a class by its name alone.
            is_conflict = other_name == name or _get_class_name(other_target) == _get_class_name(target)
            if is_conflict and (other_name, other_reference) != (name, reference):
                raise InputError(
                    f"Cannot register {reference} as the {self._description} {name!r}, because {other_reference} is "
                    f"registered as {other_name!r}. Both the name and the class name must be unique."
                )
        self._targets[name] = target

    def __contains__(self, name: object) -> bool:
        if name not in self._targets:
            self._read_entry_points()
        return name in self._targets

    def list_names(self) -> list[str]:
        """Return all names, built-in ones first."""
        self._read_entry_points()
        return list(self._targets)

    def load_class(self, name: str) -> type:
        """Import and return the class that is registered as `name`."""
        if name not in self:
            raise InputError(f"Unknown {self._description} {name!r}. Expected one of {', '.join(self.list_names())}.")
        target = self._targets[name]
        return pkgutil.resolve_name(target) if isinstance(target, str) else target

    def find_name(self, class_name: str) -> str | None:
        """Return the name under which a class called `class_name` is registered, or None."""
        for name, target in self._targets.items():
            if _get_class_name(target) == class_name:
                return name
        if self._unread_group is None:
            return None
        self._read_entry_points()
        return self.find_name(class_name)


ENCODERS = Registry(
    "encoder",
    "dhbow.encoders",
    {
        "bow": "dhbow.encoders.histograms:BoW",
        "hbow": "dhbow.encoders.histograms:HBoW",
        "tree-bow": "dhbow.encoders.trees:TreeBoW",
        "fast-bow": "dhbow.encoders.trees:FastBoW",
        "fast-hbow": "dhbow.encoders.trees:FastHBoW",
        "vlad": "dhbow.encoders.supervectors:VLAD",
        "fisher": "dhbow.encoders.supervectors:FisherVector",
    },
)
EXTRACTORS = Registry(
    "extractor",
    "dhbow.extractors",
    {
        "dense": "dhbow.features.dense:Dense",
        "dinov2": "dhbow.features.networks.dinov2:Dinov2",
        "function": "dhbow.features.networks.function:FrameFunction",
        "onnx": "dhbow.features.networks.onnx_network:OnnxNetwork",
        "stip": "dhbow.features.stip:Stip",
        "trajectories": "dhbow.features.trajectories:Trajectories",
    },
)
FILE_FORMATS = Registry(
    "file format",
    "dhbow.file_formats",
    {
        # `import_files` tries these from last to first, so a new entry takes precedence over the existing ones.
        "table": "dhbow.ingest.formats.csv_table:NumericTableFile",
        "colmap": "dhbow.ingest.formats.colmap:ColmapFile",
        "trajectories": "dhbow.ingest.formats.dense_trajectories:DenseTrajectoriesFile",
        "stip": "dhbow.ingest.formats.stip:StipFile",
        "parquet": "dhbow.ingest.formats.parquet:ParquetTableFile",
        "workbook": "dhbow.ingest.formats.csv_table:WorkbookFile",
        "arrays": "dhbow.ingest.formats.arrays:ArrayFile",
    },
)
# The classes other than encoders that a model file may contain, by the names that model format 1 stores.
MODEL_COMPONENTS = Registry(
    "model component",
    None,
    {
        "ChiSquareSVM": "dhbow.classifiers.chi2_svm:ChiSquareSVM",
        "DescriptorPCA": "dhbow.preprocessing:DescriptorPCA",
        "Detector": "dhbow.detection.detector:Detector",
        "GaussianMixture": "dhbow.codebooks.mixture:GaussianMixture",
        "Joined": "dhbow.encoders.compose:Joined",
        "KMeans": "dhbow.codebooks.kmeans.estimator:KMeans",
        "LinearSVM": "dhbow.classifiers.svm:LinearSVM",
        "Mirrored": "dhbow.encoders.compose:Mirrored",
        "PerChannel": "dhbow.encoders.compose:PerChannel",
        "PerSet": "dhbow.encoders.per_set:PerSet",
        "SignedRoot": "dhbow.preprocessing:SignedRoot",
        "Tree": "dhbow.codebooks.tree.model:Tree",
        "UnitLength": "dhbow.preprocessing:UnitLength",
        "LabelBinarizer": "sklearn.preprocessing:LabelBinarizer",
        "LinearSVC": "sklearn.svm:LinearSVC",
        "LogisticRegression": "sklearn.linear_model:LogisticRegression",
        "Normalizer": "sklearn.preprocessing:Normalizer",
        "OneVsRestClassifier": "sklearn.multiclass:OneVsRestClassifier",
        "PCA": "sklearn.decomposition:PCA",
        "Pipeline": "sklearn.pipeline:Pipeline",
        "StandardScaler": "sklearn.preprocessing:StandardScaler",
    },
)


def find_model_class(class_name: str) -> type | None:
    """Return the registered class that a model file stores as `class_name`, or None if there is none."""
    if class_name in MODEL_COMPONENTS:
        return MODEL_COMPONENTS.load_class(class_name)
    name = ENCODERS.find_name(class_name)
    return None if name is None else ENCODERS.load_class(name)


def register_encoder(name: str, encoder_class: type | str) -> None:
    """Make an encoder available to `make_model`, `save_model` and `load_model` in this process.

    To make it available to the command line too, declare it as an entry point in the group ``dhbow.encoders``.

    Parameters
    ----------
    name : str
        Value of `make_model`'s `encoder` parameter that selects it.
    encoder_class : type or str
        Subclass of `Encoder`, or a reference to one in the form ``"module:Class"``. Model files store the class name,
        so no other encoder may have it.
    """
    if _get_class_name(encoder_class) in MODEL_COMPONENTS:
        raise InputError(f"Cannot register {_format_reference(encoder_class)}: a built-in class has the same name.")
    ENCODERS.register(name, encoder_class)


def register_extractor(name: str, extractor_class: type | str) -> None:
    """Make an extractor available to `extract`, and to the models that were trained on its descriptors.

    To make it available to the command line too, declare it as an entry point in the group ``dhbow.extractors``.

    Parameters
    ----------
    name : str
        Value of `extract`'s `features` parameter that selects it. It must equal the class's `name` attribute, which
        stores and models record.
    extractor_class : type or str
        Subclass of `Extractor`, or a reference to one in the form ``"module:Class"``.
    """
    EXTRACTORS.register(name, extractor_class)


def register_file_format(name: str, file_class: type | str) -> None:
    """Make a descriptor file format available to `import_files` in this process.

    To make it available to the command line too, declare it as an entry point in the group ``dhbow.file_formats``.

    Parameters
    ----------
    name : str
        Value of `import_files`'s `format` parameter that selects it.
    file_class : type or str
        Subclass of `DescriptorFile`, or a reference to one in the form ``"module:Class"``.
    """
    FILE_FORMATS.register(name, file_class)
