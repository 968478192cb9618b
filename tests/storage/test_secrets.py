import pytest

from asyncload._errors import redact


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("az://box/a.jpg?sv=1&sig=hush&se=2", "az://box/a.jpg"),
        ("sftp://me:hush@host/a.jpg?access_token=hush", "sftp://host/a.jpg"),
        ("az://box/what?.jpg", "az://box/what?.jpg"),
        ("s3://bucket/a?sig=1", "s3://bucket/a?sig=1"),
        ("/data/a?sig=1", "/data/a?sig=1"),
    ],
)
def test_a_signed_query_is_hidden_on_other_schemes_and_names_are_left_whole(url, shown):
    assert redact(url) == shown
