"""The features that Hugging Face `datasets` keeps in an Arrow schema, carried on to `decode`.

Only a column's feature says whether an .mp4 is there for its sound or its pictures, and at what
rate the sound is wanted. So each cell of such a column takes its feature with it.
"""

import json
from typing import Any

_KEY = b"huggingface"
_MEDIA = ("Audio", "Image", "Video")

Features = dict[str, Any]  # one feature, which has a `_type`, or a dict of them by name


class Cell(dict[str, Any]):
    """A `{bytes, path}` cell. It equals the plain dict, and knows its column's feature."""

    feature: Features


def media_features(schema: Any) -> Features:
    """The features of the schema's columns that hold media, at any depth."""
    try:
        return _media_in(json.loads((schema.metadata or {})[_KEY])["info"]["features"])
    except (KeyError, TypeError, ValueError, RecursionError):  # some other tool wrote it
        return {}


def with_only_media_features(schema: Any) -> Any:
    """The schema without its other metadata, which may differ from shard to shard."""
    if features := media_features(schema):
        return schema.with_metadata({_KEY: json.dumps({"info": {"features": features}})})
    return schema.remove_metadata()


def with_cells(value: Any, features: Features) -> Any:
    """Rows, or any part of one, in which each cell of media has been made a `Cell`."""
    if features and isinstance(value, list):
        return [with_cells(member, features) for member in value]
    if features and isinstance(value, dict):
        if _is_feature(features):
            value = Cell(value)
            value.feature = features
        else:
            for name in features.keys() & value.keys():
                value[name] = with_cells(value[name], features[name])
    return value


def _media_in(features: Any) -> Features:
    """Leave out all other features, and the levels that only stand for lists."""
    if isinstance(features, list) and features:
        return _media_in(features[0])
    if not isinstance(features, dict):
        return {}
    if _is_feature(features):
        return features if features["_type"] in _MEDIA else _media_in(features.get("feature"))
    return {name: found for name, inner in features.items() if (found := _media_in(inner))}


def _is_feature(features: Features) -> bool:
    return isinstance(features.get("_type"), str)
