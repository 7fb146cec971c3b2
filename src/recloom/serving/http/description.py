"""The server's OpenAPI document, and a page of it that needs no network."""

import json
from html import escape
from typing import Any

from recloom import __version__
from recloom.serving.http.requests import MOST_ROWS
from recloom.serving.http.watching import Version
from recloom.serving.recommender import MOST_ITEMS


def _object(**properties: Any) -> dict[str, Any]:
    return {"type": "object", "properties": properties}


def _list(items: Any) -> dict[str, Any]:
    return {"type": "array", "items": items}


def _post(summary: str, request: Any, example: Any, answer: Any) -> dict[str, Any]:
    def content(schema: Any, **more: Any) -> dict[str, Any]:
        return {"content": {"application/json": {"schema": schema, **more}}}

    refusal = {"description": "Refused", **content(_object(error={"type": "string"}))}
    responses = {"200": {"description": "Done", **content(answer)}, "default": refusal}
    body = {"required": True, **content(request, example=example)}
    return {"post": {"summary": summary, "requestBody": body, "responses": responses}}


def _get(summary: str) -> dict[str, Any]:
    return {"get": {"summary": summary, "responses": {"200": {"description": "Done"}}}}


def document(version: Version) -> dict[str, Any]:
    paths, numbers = {}, _list({"type": "number"})
    if (scorer := version.scorer) is not None:
        row = {"type": "object", "properties": {x: {} for x in (*scorer.columns, *scorer.optional)}}
        request = _object(rows=_list(row) | {"maxItems": MOST_ROWS}, context=row)
        scores = {x: _list(numbers) if x in scorer.classes else numbers for x in scorer.labels}
        paths["/score"] = _post(
            "Score rows. Give every column, in them or in the context; null is unknown.",
            request | {"required": ["rows"]},
            {"rows": [dict.fromkeys(scorer.columns)], "context": {}},
            _object(scores={"type": "object", "properties": scores}),
        )
    if version.recommender is not None:
        one = {"type": ["string", "integer"]}
        count = {"type": "integer", "minimum": 1, "maximum": MOST_ITEMS}
        lists = dict.fromkeys(("history", "allow", "deny"), _list(one))
        others = {"include_seen": {"type": "boolean"}, "context": _object(), "candidates": count}
        paths["/recommend"] = _post(
            "Give the best items for a history, oldest first, or for a user.",
            _object(user=one, k=count, **lists, **others),
            {"history": [], "k": 10},
            _object(items=_list({"type": "string"}), scores=numbers),
        )
    named = {"parameters": [{"name": "name", "in": "path", "required": True, "schema": {}}]}
    tensors = _object(inputs=_list(_object(name={}, shape={}, datatype={}, data={})))
    paths |= {
        "/v2/models/{name}/infer": named
        | _post("Do the same in the Open Inference Protocol.", tensors, {"inputs": []}, _object()),
        "/v2/models/{name}": named | _get("Describe the model's inputs and outputs."),
        "/v2/health/ready": _get("Say that the server is ready."),
        "/metrics": _get("Give the metrics, for Prometheus."),
    }
    return {
        "openapi": "3.1.0",
        "info": {"title": "Recloom", "version": __version__},
        "paths": paths,
    }


def page(version: Version) -> str:
    parts = []
    for path, methods in document(version)["paths"].items():
        entry = methods[method := "post" if "post" in methods else "get"]
        parts.append(f"<h2>{method.upper()} {escape(path)}</h2><p>{escape(entry['summary'])}</p>")
        for body in entry.get("requestBody", {}).get("content", {}).values():
            example, schema = (
                escape(json.dumps(body[x], indent=2, ensure_ascii=False))
                for x in ("example", "schema")
            )
            parts.append(
                f"<pre>{example}</pre><details><summary>Schema</summary><pre>{schema}</pre></details>"
            )
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8"><title>Recloom</title>'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        '<body style="font: 16px system-ui; max-width: 50em; margin: auto; padding: 1em">'
        f'<h1>Recloom</h1><p><a href="openapi.json">OpenAPI document</a></p>{"".join(parts)}</html>'
    )
