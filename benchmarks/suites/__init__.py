"""A suite is a function that takes a `Bench`, compares contestants and states its targets."""

from benchmarks.suites import cache, cluster, cores, index, lazy, race, records, soak, stalls, wrap

SUITES = {
    "cores-small": cores.small,
    "cores-images": cores.images,
    "cores-large": cores.large,
    "cores-warm": cores.warm,
    "read-cpu": race.read_cpu,
    "small": race.small,
    "images": race.images,
    "tail": stalls.tail,
    "clips": stalls.clips,
    "audio": stalls.audio,
    "segments": lazy.segments,
    "video": lazy.video,
    "wrap-boto3": wrap.boto3,
    "wrap-pairs": wrap.pairs,
    "wrap-s3": wrap.s3,
    "wrap-memory": wrap.memory,
    "wrap-local": wrap.local,
    "cache-fill": cache.fill,
    "points": cache.points,
    "index": index.index,
    "parquet-images": records.parquet_images,
    "text": records.text,
    "tar-stream": records.tar_stream,
    "records-memory": records.records_memory,
    "interference": stalls.interference,
    "ray": cluster.ray_actors,
    "soak": soak.soak,
}
