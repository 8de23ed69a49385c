"""Imports the libraries of the extra "dinov2" without their telemetry, and runs ONNX graphs."""

import importlib
import os
import threading
from collections import OrderedDict
from dataclasses import dataclass, field
from types import ModuleType
from typing import TYPE_CHECKING

from dhbow.errors import InputError

if TYPE_CHECKING:
    from onnxruntime import InferenceSession

# The libraries read these variables when they are imported or first used, so they stay set.
_NO_TELEMETRY_ENVIRONMENT = {"ORT_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
_MAX_CACHED_SESSIONS = 2
_FATAL_LOG_SEVERITY = 4  # errors are raised as exceptions, so the log would repeat them

_sessions: OrderedDict[str, InferenceSession] = OrderedDict()
_sessions_lock = threading.Lock()


def import_library(module_name: str) -> ModuleType:
    """Import a library of the extra. Raise InputError, which says what to install, if it is missing."""
    os.environ.update(_NO_TELEMETRY_ENVIRONMENT)
    try:
        return importlib.import_module(module_name)
    except ImportError as error:
        raise InputError(
            f"Features from a neural network require {module_name}, which cannot be imported ({error}). Install dhbow "
            "with its extra here and on every worker: pip install 'dhbow[dinov2]', or '.[dinov2]' in a clone."
        ) from error


@dataclass(frozen=True)
class Network:
    """A serialized ONNX model with its weights. It is sent to workers, so they need no file and no download."""

    key: str  # identifies the content
    content: bytes = field(repr=False)

    def get_session(self) -> InferenceSession:
        """Return this process's single-threaded session for the model. Several threads may run it at once."""
        with _sessions_lock:
            if self.key not in _sessions:
                _sessions[self.key] = self._create_session()
                if len(_sessions) > _MAX_CACHED_SESSIONS:
                    _sessions.popitem(last=False)
            _sessions.move_to_end(self.key)
            return _sessions[self.key]

    def _create_session(self) -> InferenceSession:
        onnxruntime = import_library("onnxruntime")
        onnxruntime.disable_telemetry_events()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1  # Dask already runs one task on each core
        options.log_severity_level = _FATAL_LOG_SEVERITY
        return onnxruntime.InferenceSession(self.content, options, providers=["CPUExecutionProvider"])
