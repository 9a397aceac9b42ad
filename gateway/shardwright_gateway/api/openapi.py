"""The OpenAPI document. The routes read their own bodies, so their schemas are added here from the same types."""

from importlib import metadata

from fastapi import FastAPI
from fastapi.openapi.utils import get_openapi
from pydantic.json_schema import models_json_schema

from shardwright.records import Json
from shardwright_gateway.api.auth import is_open
from shardwright_gateway.dialects.requests import (
    Body,
    ChatRequest,
    CompletionRequest,
    DetokenizeRequest,
    TokenizeRequest,
)

_BODIES: dict[str, type[Body]] = {
    "/v1/chat/completions": ChatRequest,
    "/v1/completions": CompletionRequest,
    "/tokenize": TokenizeRequest,
    "/detokenize": DetokenizeRequest,
}
_SCHEMAS = "#/components/schemas/"
_ERROR_FIELDS = {key: {"type": "string"} for key in ("message", "type")}
_ERROR_FIELDS_OR_NULL = {key: {"type": ["string", "null"]} for key in ("param", "code")}
_ERROR = {"type": "object", "properties": _ERROR_FIELDS | _ERROR_FIELDS_OR_NULL, "required": [*_ERROR_FIELDS]}
_REFUSAL = {
    "description": "An error in OpenAI's shape. A 429 or 503 has Retry-After.",
    "content": {"application/json": {"schema": {"$ref": f"{_SCHEMAS}Refusal"}}},
}


def document(app: FastAPI) -> Json:
    about = "OpenAI's API. In a request, null counts as absent and unknown fields are ignored."
    found = get_openapi(title=app.title, version=metadata.version("shardwright"), description=about, routes=app.routes)
    kinds = [(kind, "validation") for kind in _BODIES.values()]
    references, schemas = models_json_schema(kinds, ref_template=f"{_SCHEMAS}{{model}}")  # type: ignore[arg-type]
    for path, operations in found["paths"].items():
        for operation in operations.values():
            operation["responses"].pop("422", None)
            if not is_open(path):
                operation["security"] = [{"key": []}, {}]
                operation["responses"] |= {"4XX": _REFUSAL, "503": _REFUSAL}
    for path, kind in _BODIES.items():
        operation, content = found["paths"][path]["post"], {"schema": references[kind, "validation"]}
        operation["requestBody"] = {"required": True, "content": {"application/json": content}}
        if "stream" in kind.model_fields:
            operation["responses"]["200"]["content"]["text/event-stream"] = {}
    found["paths"]["/health"]["get"]["responses"]["503"] = {"description": "No plan can serve."}
    found["paths"]["/metrics"]["get"]["responses"]["200"]["content"] = {"text/plain": {}}
    refusal = {"type": "object", "properties": {"error": _ERROR}, "required": ["error"]}
    key = {"type": "http", "scheme": "bearer", "description": "Needed if the model has spec.apiKeySecretRef."}
    return found | {"components": {"schemas": schemas["$defs"] | {"Refusal": refusal}, "securitySchemes": {"key": key}}}
