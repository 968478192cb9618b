import pytest
import torch

from asyncload import File, image_folder, mix
from tests.sources.test_listing import write


@pytest.fixture
def folder(tmp_path):
    def make(classes):
        write(tmp_path / classes, [f"{name}/1.jpg" for name in classes.split()])
        return image_folder(tmp_path / classes)

    return make


@pytest.mark.parametrize(
    "join",
    [
        lambda a, b: a + b,
        lambda a, b: mix([a, b]),
        lambda a, b: mix([a, a]) + b.lazy(),
        lambda a, b: a + [(File("x"), 0)] + b[::-1],  # noqa: RUF005
        lambda a, b: a + b.map(lambda item: {"image": item[0], "label": torch.tensor(item[1])}),
    ],
)
def test_folders_whose_labels_disagree_are_not_joined(folder, join):
    with pytest.raises(ValueError, match="label 0 is 'cat' in one and 'dog' in another"):
        join(folder("cat dog"), folder("dog"))


def test_one_class_cannot_have_two_labels(folder):
    with pytest.raises(ValueError, match="'dog' is label 1 in one and 0 in another"):
        folder("cat dog")[1:] + folder("dog")


def test_folders_are_joined_if_their_labels_agree_or_are_renumbered(folder):
    a, b = folder("cat dog"), folder("dog")
    assert (a + folder("cat")).targets == [0, 1, 0]
    renumbered = b.map(lambda item: (item[0], a.classes.index(b.classes[item[1]])))
    assert [label for _, label in a + renumbered] == [0, 1, 1]
    assert not hasattr(a + renumbered, "classes")
