"""Files that were given by their address. Each is fetched once, so that every member and fork reads the same."""

from collections.abc import Sequence

from teamtape.schema.base import MAX_FILE_BYTES
from teamtape.schema.errors import ConfigurationError
from teamtape.schema.files import File

_SECONDS = 60


async def fetched(files: Sequence[File]) -> tuple[File, ...]:
    """Raises `ConfigurationError` if one cannot be had, or if together they pass the limit."""
    whole: list[File] = []
    for file in files:
        whole.append(File(content=await _download(file), name=file.name) if file.url else file)
        if (size := sum(each.size for each in whole)) > MAX_FILE_BYTES:
            raise ConfigurationError(f"The files have {size:,} bytes or more, and the limit is {MAX_FILE_BYTES:,}.")
    return tuple(whole)


async def _download(file: File) -> bytes:
    import aiohttp

    data = bytearray()
    try:
        async with (
            aiohttp.ClientSession(trust_env=True, timeout=aiohttp.ClientTimeout(_SECONDS)) as session,
            session.get(file.url or "", raise_for_status=True) as response,
        ):
            while len(data) <= MAX_FILE_BYTES and (piece := await response.content.readany()):
                data += piece
    except (aiohttp.ClientError, TimeoutError) as error:
        # The error's own text has the address, which may be signed.
        why = f"HTTP {error.status}" if isinstance(error, aiohttp.ClientResponseError) else type(error).__name__
        raise ConfigurationError(f"Cannot fetch the file {file.name}: {why}.") from None
    return bytes(data)
