"""A suite is a function that takes a `Bench`, compares contestants and states its targets."""

from benchmarks.suites import cache, index, race, scaling, soak, sources, stalls, wrap

SUITES = {
    "small": race.small,
    "images": race.images,
    "large": race.large,
    "images-decoder": race.images_decoder,
    "tail": stalls.tail,
    "clips": stalls.clips,
    "audio": stalls.audio,
    "wrap-npy": wrap.npy,
    "wrap-images": wrap.images,
    "wrap-local": wrap.local,
    "cache-fill": cache.fill,
    "cache-partial": cache.partial,
    "cache-index": cache.index,
    "points": cache.points,
    "index": index.index,
    "rows": sources.rows,
    "tar": sources.tar,
    "listing": sources.listing,
    "manifest": sources.manifest,
    "decoder": sources.decoder,
    "interference": stalls.interference,
    "auto": scaling.auto,
    "scaling": scaling.scaling,
    "small-https": race.small_https,
    "images-https": race.images_https,
    "small-minio": race.small_minio,
    "images-minio": race.images_minio,
    "soak": soak.soak,
}
