"""GitHub's own description of its API, as the judge of the fake server's traffic."""

import functools
import json
from pathlib import Path

import jsonschema

DESCRIPTION = Path(__file__).resolve().parents[2] / "build" / "openapi" / "api.github.com.json"
MISSING = "needs GitHub's OpenAPI description: make build/openapi/api.github.com.json"

_BLANKS = {"string": "x", "integer": 1, "number": 1, "boolean": False, "array": []}
# Any endpoint can answer these, and the description lists them only here and there.
_COMMON_ERRORS = (401, 403, 404, 429, 500, 502, 503)


class Mismatch(AssertionError):
    pass


def _or_null(keyword):
    check = jsonschema.Draft4Validator.VALIDATORS[keyword]

    def nullable(validator, value, instance, schema):
        if instance is not None or not schema.get("nullable"):
            yield from check(validator, value, instance, schema)

    return nullable


_Validator = jsonschema.validators.extend(
    jsonschema.Draft4Validator, {word: _or_null(word) for word in ("type", "enum", "allOf", "anyOf", "oneOf")}
)


@functools.cache
def load():
    return Description(json.loads(DESCRIPTION.read_bytes())) if DESCRIPTION.is_file() else None


class Description:
    def __init__(self, document):
        self.document = document
        self._validator = _Validator(document)

    def resolve(self, node):
        while "$ref" in node:
            node = functools.reduce(dict.get, node["$ref"].split("/")[1:], self.document)
        return node

    def schema(self, name):
        return self.document["components"]["schemas"][name]

    def check_request(self, method, template, values, body):
        """`values` holds the parameters of both the path and the query."""
        operation = self._operation(method, template)
        declared = {p["name"]: p["schema"] for p in map(self.resolve, operation.get("parameters", []))}
        for name, value in values.items():
            if name not in declared:
                raise Mismatch(f"{method} {template} has no parameter {name!r}")
            is_number = declared[name].get("type") == "integer" and value.isdigit()
            self._validate(int(value) if is_number else value, declared[name])
        request_body = operation.get("requestBody", {})
        if body is None and not request_body.get("required"):
            return
        if not request_body:
            raise Mismatch(f"{method} {template} takes no body")
        schema = request_body["content"]["application/json"]["schema"]
        self.completed(body, schema)
        self._validate(body, schema)

    def reply(self, method, template, status, body):
        """`body`, with every other field that GitHub always sends."""
        response = self._operation(method, template)["responses"].get(str(status))
        if response is None and status in _COMMON_ERRORS:
            return self.valid(body, self.schema("basic-error"))
        if response is None:
            raise Mismatch(f"{method} {template} never answers {status}")
        schema = self.resolve(response).get("content", {}).get("application/json", {}).get("schema")
        return body if schema is None or body is None else self.valid(body, schema)

    def valid(self, value, schema):
        whole = self.completed(value, schema)
        self._validate(whole, schema)
        return whole

    def completed(self, value, schema):
        """Also refuses a field that the schema does not name, which validation would let through."""
        schema = self.resolve(schema)
        if choices := schema.get("oneOf") or schema.get("anyOf"):
            return self.completed(value, choices[0]) if isinstance(value, dict) else value
        if isinstance(value, list):
            return [self.completed(item, schema.get("items", {})) for item in value]
        properties = schema.get("properties")
        if not isinstance(value, dict) or not properties:
            return value
        if unnamed := set(value) - set(properties):
            raise Mismatch(f"{schema.get('title', 'the schema')} has no field {sorted(unnamed)}")
        absent = (name for name in schema.get("required", []) if name not in value)
        given = {name: self.completed(item, properties[name]) for name, item in value.items()}
        return given | {name: self.least(properties.get(name, {})) for name in absent}

    def least(self, schema):
        """The least that GitHub may send: required fields only, and null wherever it is allowed."""
        schema = self.resolve(schema)
        if schema.get("nullable"):
            return None
        if choices := schema.get("oneOf") or schema.get("anyOf"):
            return self.least(choices[0])
        if parts := schema.get("allOf"):
            return functools.reduce(lambda whole, part: self.least(part) | whole, parts, {})
        if "enum" in schema:
            return schema["enum"][0]
        if schema.get("format") == "date-time":
            return "2020-01-01T00:00:00Z"
        return _BLANKS[schema["type"]] if schema.get("type") in _BLANKS else self.completed({}, schema)

    def _operation(self, method, template):
        operation = self.document["paths"].get(template, {}).get(method.lower())
        if operation is None or operation.get("deprecated"):
            raise Mismatch(f"GitHub has no {method} {template}")
        return operation

    def _validate(self, value, schema):
        if error := next(self._validator.evolve(schema=schema).iter_errors(value), None):
            raise Mismatch(f"{error.json_path}: {error.message[:500]}")
