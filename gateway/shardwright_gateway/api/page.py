"""The routes that serve the files of the status page."""

from importlib import resources

from fastapi import APIRouter, HTTPException, Response

_MEDIA_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
_CONTENT_POLICY = [
    "default-src 'none'",
    *(f"{kind}-src 'self'" for kind in ("script", "style", "img", "connect")),
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    # With these the browser refuses to parse any string as HTML, so a model's words cannot become markup.
    "require-trusted-types-for 'script'",
    "trusted-types 'none'",
]
_HEADERS = {
    "Content-Security-Policy": "; ".join(_CONTENT_POLICY),
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",  # after an upgrade, old scripts must not meet new ones
}


def routes() -> APIRouter:
    router = APIRouter(include_in_schema=False)
    files = _read_files()

    @router.get("/static/{name}")
    async def static(name: str) -> Response:
        if name not in files:
            raise HTTPException(404)
        content, media_type = files[name]
        return Response(content, headers=_HEADERS, media_type=media_type)

    @router.api_route("/", methods=["GET", "HEAD"])
    async def index() -> Response:
        return await static("index.html")

    return router


def _read_files() -> dict[str, tuple[bytes, str]]:
    """Returns the content and the media type of each file, by its name."""
    files = {}
    for file in (resources.files("shardwright_gateway.api") / "static").iterdir():
        extension = file.name.rpartition(".")[2]
        if extension in _MEDIA_TYPES:
            files[file.name] = file.read_bytes(), _MEDIA_TYPES[extension]
    return files
