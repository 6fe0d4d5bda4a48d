"""Pickles and copies of a received item."""

import copy
import pickle

import ml_dtypes
import numpy as np
import pytest

import towline
from support import MIB, pattern, run_script, same, wait_for_stats, with_helpers


def pickled(protocol):
    return lambda value: pickle.loads(pickle.dumps(value, protocol))


each_way = pytest.mark.parametrize(
    "duplicate",
    [copy.copy, copy.deepcopy, pickled(0), pickled(2), pickled(5)],
    ids=["copy", "deepcopy", "pickle0", "pickle2", "pickle5"],
)


@each_way
def test_a_duplicate_has_the_value_and_memory_of_its_own(source, reader, duplicate):
    for sent in (
        pattern(9 * MIB),
        np.arange(1, 7).astype(ml_dtypes.bfloat16).reshape(2, 3).T,
        np.array(2.5),
        np.ones((3, 0), bool),
    ):
        source.put("key", sent)
        got = reader.get(source.address, "key")
        made = duplicate(got)
        got.numpy()[...] = 0
        del got
        wait_for_stats(reader, pool_bytes_used=0)
        assert (type(made), made.device) == (towline.Tensor, "cpu")
        assert same(made, sent)
        reader.put("again", made, copy=False)
        assert same(source.get(reader.address, "again"), sent)


@each_way
def test_a_duplicate_of_resident_content_is_writable_and_has_what_its_views_show(reader, duplicate, torch):
    resident = reader.keep("content", np.ones(MIB, np.uint8))
    resident.torch()[0] = 2
    made = duplicate(resident)
    made.numpy()[1] = 3
    assert made.numpy()[:3].tolist() == [2, 3, 1]
    assert same(reader.lookup("content"), np.ones(MIB, np.uint8))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickled(5)])
def test_a_tensor_that_occurs_twice_is_duplicated_once(reader, duplicate):
    tensor = reader.empty(4, "uint8")
    made = duplicate({"a": tensor, "b": [tensor, 1]})
    assert made["a"] is made["b"][0] is not tensor


def test_a_pickle_whose_bytes_do_not_fit_is_refused(reader):
    make, arguments, (dtype, _, raw) = reader.empty(4, "uint8").__reduce__()
    for shape in (5,), (-4,), (2**62, 4):
        with pytest.raises(towline.InvalidArgument):
            make(*arguments).__setstate__((dtype, shape, raw))


def test_len_is_the_first_extent(reader):
    assert [len(reader.empty(shape, "int32")) for shape in ((3, 5), 0, (2, 0))] == [3, 0, 2]
    with pytest.raises(TypeError, match=r"shape \(\)"):
        len(reader.empty((), "int32"))


def test_an_item_leaves_a_data_loaders_worker(source):
    for index in range(4):
        source.put(str(index), {"image": pattern(3 * MIB, index), "index": index})
    script = """
        import sys, torch, towline
        from support import MIB, pattern, same

        class Remote(torch.utils.data.Dataset):
            node = None
            def __len__(self):
                return 4
            def __getitem__(self, index):
                self.node = self.node or towline.Node(pool="16MiB")
                return self.node.get(sys.argv[1], str(index))

        for item in torch.utils.data.DataLoader(Remote(), batch_size=None, num_workers=1):
            print(type(item["image"]).__name__, same(item["image"], pattern(3 * MIB, item["index"])))
    """
    assert run_script(with_helpers(script), source.address).splitlines() == ["Tensor True"] * 4
