"""What S3's error codes mean to the user."""

import re

from asyncload._storage.base import Kind, StorageError
from asyncload._storage.http.client import failure
from asyncload._storage.retry import Transient

STALE_KEYS = {"ExpiredToken", "InvalidToken", "TokenRefreshRequired", "InvalidAccessKeyId"}
_THROTTLED = {"SlowDown", "Throttling", "ThrottlingException", "RequestLimitExceeded"}
_PASSING = {"RequestTimeout", "PriorRequestNotComplete", "InternalError", "OperationAborted"}
_EXPIRED = "the credentials have expired and no newer ones were found; renew them"
_MEANINGS: dict[str, tuple[Kind, str]] = {
    "NoSuchBucket": ("missing", "no such bucket; check its name and the endpoint"),
    "ExpiredToken": ("denied", _EXPIRED),
    "TokenRefreshRequired": ("denied", _EXPIRED),
    "InvalidToken": ("denied", "access denied: the session token is not valid"),
    "InvalidAccessKeyId": ("denied", "access denied: the endpoint does not know this access key"),
    "SignatureDoesNotMatch": ("denied", "access denied: the secret key is wrong"),
    "RequestTimeTooSkewed": ("denied", "access denied: this machine's clock is wrong; set it"),
    "AuthorizationHeaderMalformed": ("denied", "access denied: check the region and the keys"),
    "InvalidObjectState": ("other", "the object is archived; restore it first"),
}
_DENIED = (
    "access denied; check the credentials and the bucket's policy. Without permission to list "
    "the bucket, a key that is not there is refused too"
)


def field(body: bytes | bytearray, name: bytes) -> str:
    """A one-word element of an error, which need not be well-formed XML."""
    match = re.search(rb"<%b>([\w.-]{1,64})</" % name, body)
    return match[1].decode() if match else ""


def s3_failure(url: str, status: int, code: str, retry_after: str = "") -> Exception:
    said = f"HTTP {status} {code}".rstrip()
    if code in _MEANINGS:
        kind, meaning = _MEANINGS[code]
        return StorageError(kind, url, f"{meaning} ({said})")
    if status < 500 and status != 429 and (code in _THROTTLED or code in _PASSING):
        return Transient(f"the server said {said}", throttled=code in _THROTTLED)
    if status == 403:
        return StorageError("denied", url, f"{_DENIED} ({said})")
    return failure(url, status, code, retry_after)
