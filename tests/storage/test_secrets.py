import re

import pytest

from asyncload._errors import redact
from asyncload._storage import sync
from asyncload._storage.base import StorageError


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("az://box/a.jpg?sv=1&sig=hush&se=2", "az://box/a.jpg"),
        ("sftp://me:hush@host/a.jpg?access_token=hush", "sftp://host/a.jpg"),
        ("sftp://me:hu/sh@host/a@2x.jpg", "sftp://host/a@2x.jpg"),
        ("https://me:hu@sh@host/a.jpg", "https://host/a.jpg"),
        ("https://host:8443/a@2x.jpg", "https://host:8443/a@2x.jpg"),
        ("https://[fe80:1::a]/a@2x.jpg", "https://[fe80:1::a]/a@2x.jpg"),
        ("zip://a::s3://bucket/b@2.zip", "zip://a::s3://bucket/b@2.zip"),
        ("az://box/what?.jpg", "az://box/what?.jpg"),
        ("s3://bucket/a?sig=1", "s3://bucket/a?sig=1"),
        ("/data/a?sig=1", "/data/a?sig=1"),
    ],
)
def test_a_signed_query_is_hidden_on_other_schemes_and_names_are_left_whole(url, shown):
    assert redact(url) == shown


@pytest.mark.parametrize("scheme", ["http", "ftp"])
def test_no_part_of_a_password_with_a_slash_reaches_the_error(scheme):
    with pytest.raises(StorageError) as caught:
        sync.read_bytes(f"{scheme}://me:hush/quiet@127.0.0.1:1/a")
    assert not re.search("hush|quiet", str(caught.value))
