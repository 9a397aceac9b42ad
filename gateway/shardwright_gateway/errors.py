"""Errors in the shape that OpenAI clients expect."""

from starlette.responses import JSONResponse

from shardwright.records import Json


class ApiError(Exception):
    def __init__(
        self,
        status: int,
        message: str,
        param: str | None = None,
        code: str | None = None,
        retry_after: int | None = None,
    ) -> None:
        # It may quote half of a surrogate pair, which cannot be sent.
        super().__init__(message.encode(errors="replace").decode())
        self.status, self.param, self.code, self.retry_after = status, param, code, retry_after

    def to_json(self) -> Json:
        kind = "rate_limit_error" if self.status == 429 else "invalid_request_error"
        kind = "server_error" if self.status >= 500 else kind
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}

    def headers(self) -> dict[str, str]:
        challenge = {"WWW-Authenticate": "Bearer"} if self.status == 401 else {}
        return challenge | ({"Retry-After": str(self.retry_after)} if self.retry_after else {})

    def response(self) -> JSONResponse:
        return JSONResponse(self.to_json(), self.status, self.headers())
