"""Keys from botocore's chain, kept fresh off the loop. One refresh serves every request."""

from typing import Any

from asyncload._errors import printable
from asyncload._storage.base import StorageError
from asyncload._storage.context import Context, Shared
from asyncload._storage.retry import Transient
from asyncload._storage.s3.settings import Keys, S3Settings
from asyncload._storage.threads import Stalled

# botocore hands out keys that are good for ten minutes at least, where their source allows.
_RENEW_SECONDS = 60
_TRUST_SECONDS = 300
# Other errors may quote what a credential process or service printed.
_QUOTABLE = {"ProfileNotFound", "PartialCredentialsError", "UnauthorizedSSOTokenError"}

NO_CREDENTIALS = (
    "no AWS credentials were found. Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or "
    "AWS_PROFILE; for a public bucket, pass storage_options={'anon': True}"
)


def explain(error: Exception) -> str:
    name = type(error).__name__
    if name == "NoCredentialsError":
        return NO_CREDENTIALS
    detail = printable(str(error)) if name in _QUOTABLE else name
    return f"getting AWS credentials failed ({detail}); try `aws sts get-caller-identity`"


class Credentials:
    """The current AWS keys: the user's fixed ones, or those that botocore finds."""

    def __init__(self, context: Context, settings: S3Settings) -> None:
        self._context, self._settings = context, settings
        self._keys: Keys | None = None
        self._loaded_at = self._tried_at = 0.0
        self._distrusted = False  # the provider may think refused keys good for a while yet
        self._provider: Any = None
        self._loading = Shared(self._load)

    def current(self) -> Keys | None:
        """The keys, if they can be had without waiting."""
        if self._keys is not None and self._settings.keys is None:
            now = self._context.now()
            if now - self._loaded_at > _TRUST_SECONDS:
                return None
            if now - self._tried_at > _RENEW_SECONDS:
                self._loading.start()
        return self._keys

    async def load(self, url: str) -> Keys:
        try:
            keys = self._settings.keys or await self._loading.join()
        except Stalled:
            raise Transient("the source of AWS credentials did not answer") from None
        except Exception as error:
            if self._keys is not None:  # it has worked before
                raise Transient(explain(error)) from None
            raise StorageError("denied", url, explain(error)) from None
        if not all(part.isascii() and part.isprintable() for part in keys if part):
            reason = "the AWS credentials hold a line break or another stray character"
            raise StorageError("denied", url, reason)
        self._keys = keys
        return keys

    async def replace(self, url: str, refused: Keys) -> bool:
        """Look for other keys than these, which the server has refused. True if there are some."""
        if self._settings.keys is not None:
            return False
        if self._keys == refused:
            self._distrusted = True
            await self.load(url)
        if self._keys == refused and self._distrusted:  # that was a renewal already under way
            await self.load(url)
        return self._keys != refused

    async def close(self) -> None:
        await self._loading.close()

    async def _load(self) -> Keys:
        self._tried_at = self._context.now()
        if self._distrusted:
            self._provider, self._distrusted = None, False
        self._provider, self._keys = await self._context.threads.call(self._ask_botocore)
        self._loaded_at = self._context.now()
        return self._keys

    def _ask_botocore(self) -> tuple[Any, Keys]:
        from botocore.exceptions import NoCredentialsError
        from botocore.session import Session

        provider = self._provider or Session(profile=self._settings.profile).get_credentials()
        if provider is None:
            raise NoCredentialsError
        frozen = provider.get_frozen_credentials()
        return provider, Keys(frozen.access_key, frozen.secret_key, frozen.token)
