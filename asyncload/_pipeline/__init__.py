"""The I/O process, which schedules reads and tasks.

main.py             the shell: sockets and timers, which feed the scheduler and obey it
scheduler.py        events in, commands out; commands.py has those, and state.py the ledger
batches.py          a batch's reads, bad samples and delivery
tasks.py            looking up, decoding and collating, and which worker gets each
loans.py            a stream's tasks on the workers of another pipeline
worker_requests.py  what user code reads as it runs; scouting.py foresees that under `wrap`
sizing.py           the memory budget, and the model that sets the automatic settings
read_service.py     gets files into the arena, from the cache or through fetcher.py
pool.py             starts, watches and replaces the workers
zygote.py           the parent of the I/O processes that are added for speed
"""

# Each further kind of task, as the `Supplier` that gives it out.
SUPPLIERS = (
    "asyncload._pipeline.record_blocks:RecordBlocks",
    "asyncload._pipeline.stream_chunks:StreamChunks",
)
