"""The ways in which people really run their code."""

import os
import sys

from tests.loader.work import run, script


def test_an_unguarded_script_with_its_own_classes_and_a_running_loop(tmp_path, paths):
    source = f"""
        import asyncio, functools, asyncload
        print("top")
        calls = []

        class Sample:
            def __init__(self, value):
                self.value = value

            def note(self):
                calls.append(self.value)

        @functools.lru_cache
        def double(value):
            return 2 * value

        async def main():
            for workers in (1, 0):
                dataset = asyncload.AsyncDataset(
                    {os.path.dirname(paths[0])!r}, lambda data: Sample(double(data[0])),
                    batch_size=20, collate_fn=lambda samples: samples[-1], num_workers=workers,
                )
                for sample in dataset:
                    assert type(sample) is Sample
                    sample.note()
            return dataset  # never closed

        dataset = asyncio.run(main())
        print(calls)
    """
    assert run(script(tmp_path, source)) == "top\n[38, 78, 38, 78]\n"


def test_python_dash_c_and_helpers_without_torch(paths):
    source = f"""
import asyncload, numpy, sys
decode = lambda data: (numpy.frombuffer(data, "u1"), "torch" in sys.modules)
dataset = asyncload.AsyncDataset({paths!r}, decode, batch_size=20)
print([(batch[0][-1, 0].item(), batch[1].any().item()) for batch in dataset])
[client] = dataset._epochs._pipelines.clients
print("libtorch" in open(f"/proc/{{client.process.pid}}/maps").read())
"""
    assert run([sys.executable, "-c", source]) == "[(19, False), (39, False)]\nFalse\n"
