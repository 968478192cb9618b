"""What storage_options, the AWS variables and the profile add up to, in botocore's order.

Importing botocore's session and building a client takes about half a second, so this reads the few
settings that the fast path supports and notes any other, which then selects s3fs.
"""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from asyncload._errors import show
from asyncload._storage.context import BadSettings
from asyncload._storage.http.origin import Endpoint, Verify

# Those after the first two lines only tune s3fs, and mean nothing here.
S3_OPTIONS = frozenset(
    """anon key secret token username password profile endpoint_url use_ssl requester_pays
    client client_kwargs config_kwargs
    default_block_size default_cache_type default_fill_cache cache_regions max_concurrency
    use_listings_cache listings_expiry_time skip_instance_cache asynchronous""".split()  # noqa: SIM905
)
_KEY_NAMES = ("aws_access_key_id", "aws_secret_access_key", "aws_session_token")
S3_CLIENT_KWARGS = frozenset({"endpoint_url", "region_name", "verify", "use_ssl", *_KEY_NAMES})
_TUNING = {"max_pool_connections", "connect_timeout", "read_timeout", "retries", "tcp_keepalive"}
_SPECIAL_ENDPOINTS = ("use_fips_endpoint", "use_dualstack_endpoint", "use_accelerate_endpoint")
_AWS_REGION = re.compile(r"(us|us-gov|eu|ap|sa|ca|me|af|il|mx|cn)-(?!iso)[a-z]+-\d+")
# Not every host under amazonaws.com is S3: machines and load balancers have such names too.
_AWS_HOST = re.compile(
    r"(^|\.)s3(-fips)?(\.dualstack)?(\.[a-z0-9-]+)?(\.vpce)?\.amazonaws\.com(\.cn)?\Z"
)
_BUCKET = re.compile(r"[\w.-]+(?<!--x-s3)(?<!--xa-s3)(?<!--op-s3)(?<!\.mrap)", re.ASCII)
_HOST_LABEL = re.compile(r"[a-z0-9][a-z0-9-]{1,61}[a-z0-9]")


class Keys(NamedTuple):
    """AWS credentials, which `repr` does not show."""

    access: str
    secret: str
    token: str | None = None

    def __repr__(self) -> str:
        return "Keys(...)"


@dataclass(frozen=True)
class S3Settings:
    """Where S3 is, how to authorise requests to it, and whether that needs s3fs."""

    options: dict[str, Any] = field(repr=False)
    endpoint: Endpoint | None  # None is AWS
    base_path: str
    region: str
    use_ssl: bool
    verify: Verify
    addressing: str
    anonymous: bool
    keys: Keys | None  # None leaves them to botocore's chain
    profile: str | None
    requester_pays: bool
    needs_s3fs: bool

    def address(self, bucket: str, region: str) -> tuple[Endpoint, str]:
        """The server for a bucket, and the path that comes before its keys."""
        endpoint = self.endpoint
        virtual = self.addressing == "virtual" or (self.addressing == "auto" and endpoint is None)
        if endpoint is None:
            host = f"s3.{region}.amazonaws.com{'.cn' * region.startswith('cn-')}"
            endpoint = Endpoint("https", host, 443) if self.use_ssl else Endpoint("http", host, 80)
        if virtual and _HOST_LABEL.fullmatch(bucket) and not endpoint.is_address:
            return endpoint._replace(host=f"{bucket}.{endpoint.host}"), self.base_path
        return endpoint, f"{self.base_path}/{bucket}"

    @property
    def on_aws(self) -> bool:
        host = self.endpoint.host if self.endpoint else "s3.amazonaws.com"
        return _AWS_HOST.search(host) is not None

    def is_fast(self, bucket: str) -> bool:
        if self.needs_s3fs or not _BUCKET.fullmatch(bucket):
            return False
        return self.address(bucket, self.region)[0].proxy() is None

    def identity_prefix(self) -> str:
        if self.endpoint is None:
            return "s3://amazonaws.com" + ".cn" * self.region.startswith("cn-") + "/"
        return f"s3://{self.endpoint.authority}{self.base_path}/"


def resolve(given: Mapping[str, Any]) -> S3Settings:
    options = _fsspec_defaults() | {k: v for k, v in given.items() if v is not None}
    options.pop("headers", None)  # for the web URLs of the same dataset
    client, config = options.get("client_kwargs") or {}, options.get("config_kwargs") or {}
    if options.get("client") not in (None, "s3fs"):
        raise BadSettings(
            f"storage_options['client'] can only be 's3fs', got {options['client']!r}"
        )
    profile, services = _profile(options.get("profile"))
    s3 = {**_section(profile, "s3"), **(config.get("s3") or {})}

    def setting(name: str) -> Any:
        return os.environ.get(f"AWS_{name.upper()}") or profile.get(name)

    url = options.get("endpoint_url") or client.get("endpoint_url")
    if not url and not _is_true(setting("ignore_configured_endpoint_urls")):
        url = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")
        url = url or _section(services, "s3").get("endpoint_url") or profile.get("endpoint_url")
    try:
        endpoint = Endpoint.of(url) if url else None
    except (ValueError, AttributeError):
        shown = show(str(url).rpartition("@")[2])
        raise BadSettings(f"the endpoint must be like 'https://host:port', got '{shown}'") from None
    region = client.get("region_name") or config.get("region_name")
    region = region or os.environ.get("AWS_DEFAULT_REGION") or setting("region") or "us-east-1"
    if not re.fullmatch(r"[\w-]+", str(region), re.ASCII):
        raise BadSettings(f"the region must be a name such as 'us-east-1', got {region!r}")
    verify = client.get("verify")
    if verify is None:
        verify = setting("ca_bundle") or os.environ.get("REQUESTS_CA_BUNDLE") or True
    return S3Settings(
        options=options,
        endpoint=endpoint,
        base_path=urlsplit(url).path.rstrip("/") if url else "",
        region=region,
        use_ssl=bool(client.get("use_ssl", options.get("use_ssl", True))),
        verify=verify if isinstance(verify, bool) else os.path.expanduser(verify),
        addressing=s3.get("addressing_style", "auto"),
        anonymous=bool(options.get("anon")),
        keys=None if options.get("anon") else _keys(options, client),
        profile=options.get("profile"),
        requester_pays=bool(options.get("requester_pays")),
        needs_s3fs=bool(
            options.get("client")
            or options.keys() - S3_OPTIONS
            or client.keys() - S3_CLIENT_KWARGS
            or config.keys() - _TUNING - {"s3", "region_name", "signature_version"}
            or (config.get("s3") or {}).keys() - {"addressing_style"}
            or config.get("signature_version", s3.get("signature_version")) not in (None, "s3v4")
            or any(_is_true(s3.get(name) or setting(name)) for name in _SPECIAL_ENDPOINTS)
            or (endpoint is None and not _AWS_REGION.fullmatch(region))
        ),
    )


def _is_true(value: object) -> bool:
    return str(value).lower() == "true"


def _section(parent: Mapping[str, Any], name: str) -> dict[str, Any]:
    found = parent.get(name)
    return found if isinstance(found, dict) else {}


def _keys(options: Mapping[str, Any], client: Mapping[str, Any]) -> Keys | None:
    access = options.get("key") or options.get("username") or client.get(_KEY_NAMES[0])
    secret = options.get("secret") or options.get("password") or client.get(_KEY_NAMES[1])
    if bool(access) != bool(secret):
        raise BadSettings("storage_options needs both 'key' and 'secret', or neither")
    if access and secret:
        return Keys(access, secret, options.get("token") or client.get(_KEY_NAMES[2]))
    access, secret, token = (os.environ.get(name.upper()) for name in _KEY_NAMES)
    if access and secret and not options.get("profile"):
        return Keys(access, secret, os.environ.get("AWS_SECURITY_TOKEN") or token)
    return None


def _fsspec_defaults() -> dict[str, Any]:
    folder = os.environ.get("FSSPEC_CONFIG_DIR") or os.path.expanduser("~/.config/fsspec")
    if not os.path.isdir(folder) and not any(name.startswith("FSSPEC_S3") for name in os.environ):
        return {}
    from fsspec import config

    found: dict[str, dict[str, Any]] = {}
    config.set_conf_files(folder, found)
    config.set_conf_env(found)
    return found.get("s3", {})


def _profile(name: str | None) -> tuple[dict[str, Any], dict[str, Any]]:
    """The profile's settings, and those of the `services` section that it names."""
    name = name or os.environ.get("AWS_DEFAULT_PROFILE") or os.environ.get("AWS_PROFILE")
    config = _ini("AWS_CONFIG_FILE", "~/.aws/config", "load_config")
    shared = _ini("AWS_SHARED_CREDENTIALS_FILE", "~/.aws/credentials", "raw_config_parse")
    profiles = config.get("profiles", {})
    if name and name != "default" and name not in profiles and name not in shared:
        raise BadSettings(f"there is no AWS profile {name!r}; see `aws configure list-profiles`")
    profile = profiles.get(name or "default", {}) | shared.get(name or "default", {})
    return profile, config.get("services", {}).get(profile.get("services"), {})


def _ini(variable: str, default: str, parser: str) -> dict[str, Any]:
    path = os.path.expanduser(os.path.expandvars(os.environ.get(variable, default)))
    if not os.path.isfile(path):
        return {}
    from botocore import configloader, exceptions

    try:
        return dict(getattr(configloader, parser)(path))
    except exceptions.BotoCoreError:
        raise BadSettings(f"{show(path)} is not a valid AWS configuration file") from None
