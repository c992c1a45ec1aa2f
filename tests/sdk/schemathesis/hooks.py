"""Leads schemathesis past the first check of each route.

Left alone it names nothing that exists, and knows no field of a body that is documented as a plain
object. So those bodies get their fields here, and most requests get the ids of real things.
"""

import collections
import itertools
import os
import random

import requests
import schemathesis

URL = os.environ["AENV_URL"]
API = requests.Session()
API.headers["X-API-Key"] = os.environ["AENV_API_KEY"]
DICE = random.Random(os.environ["SEED"])
STATUSES = collections.Counter()

TEXT, FLAG = {"type": "string"}, {"type": "boolean"}
NUMBER = {"type": "integer", "minimum": 0, "maximum": 2**32 - 1}


def shape(required="", **fields):
    closed = {"type": "object", "additionalProperties": False}
    return {**closed, "properties": fields, "required": required.split()}


def many(items):
    return {"type": "array", "items": items}


def either(*examples):
    return {"anyOf": [{"enum": list(examples)}, TEXT]}


NAME = either("made", "made:v2", "saved")
# The test's own registry is the only one that its server may use.
IMAGE = either("127.0.0.1:5000/absent", "oci:/absent")
LOGIN = shape("username password", username=TEXT, password=TEXT)
SIZE = {"cpus": NUMBER, "memory_mib": NUMBER}
QUOTA = ["sandboxes", "total_sandboxes", "templates", "volumes", "secrets", "builds"]
BODIES = {
    "/aenv/v1/keys": shape("team", team=either("other"), role=either("user"), name=TEXT),
    "/aenv/v1/teams/{team}": shape(
        quota=shape(**SIZE, **dict.fromkeys(QUOTA, NUMBER)),
        requests_per_second=NUMBER,
        network=shape(allow=many(either("a.test")), deny=many(either("0.0.0.0/0"))),
    ),
    "/aenv/v1/pulls": shape(
        "image name", image=IMAGE, name=NAME, disk_mib=NUMBER, credentials=LOGIN, **SIZE
    ),
    "/aenv/v1/pushes": shape(
        "template image", template=TEXT, image=IMAGE, credentials=LOGIN, referrer=FLAG
    ),
    "/aenv/v1/builds": shape(
        "name dockerfile lazy",
        name=NAME,
        dockerfile=either("FROM tiny", "ARG A\nFROM tiny\nENV A=$A"),
        lazy={"enum": [True]},
        args={"type": "object", "additionalProperties": TEXT},
        context=TEXT,
        target=TEXT,
        source=TEXT,
        start_command=TEXT,
        **SIZE,
    ),
    "/aenv/v1/sandboxes/{id}/checkpoints": shape(
        name=TEXT, labels={"type": "object", "additionalProperties": TEXT}
    ),
    "/aenv/v1/pools/{template}": shape(size=NUMBER, restricted=FLAG),
    "/aenv/v1/levels": shape("sandboxes", sandboxes=many(either("a" * 20))),
    "/aenv/v1/store/verify": shape("templates", templates={**many(TEXT), "minItems": 1}),
    "/aenv/v1/templates/{name}/prefetch": shape(whole=FLAG),
    "/aenv/v1/templates/{name}/expiry": shape(
        "expiry", expiry={"anyOf": [either("never"), shape("after_seconds", after_seconds=NUMBER)]}
    ),
}


@schemathesis.hook
def before_load_schema(_context, document):
    for path, schema in BODIES.items():
        for operation in document["paths"][path].values():
            if "requestBody" in operation:
                operation["requestBody"]["content"]["application/json"]["schema"] = schema


def post(path, **body):
    reply = API.post(URL + path, json=body)
    reply.raise_for_status()
    return reply.json()


SERIAL = itertools.count()


def fresh():
    # A generated request may have taken any name that it has seen in a reply.
    return f"real-{next(SERIAL)}"


def make_template():
    made = post("/aenv/v1/builds", name=fresh(), dockerfile="FROM tiny", lazy=True, memory_mib=256)
    while API.get(f"{URL}/aenv/v1/builds/{made['build']}?from=999").json()["state"] == "building":
        pass
    return made


# How each is made, the field with its id, and the route that tells whether it is still there.
KINDS = {
    "sandbox": (lambda: post("/v2/sandboxes", templateID="tiny"), "sandboxID", "/sandboxes"),
    "template": (make_template, "template", "/v2/templates"),
    "secret": (lambda: post("/secrets", name=fresh(), value="v"), "secretID", "/secrets"),
    "volume": (lambda: post("/volumes", name=fresh()), "volumeID", "/volumes"),
}
REAL = {}
TINY = ["tiny", API.get(f"{URL}/templates/aliases/tiny").json()["templateID"]]


def real(kind):
    make, field, route = KINDS[kind]
    if kind not in REAL or not API.get(f"{URL}{route}/{REAL[kind][field]}").ok:
        REAL[kind] = make()
    return REAL[kind][field]


@schemathesis.hook
def before_call(_context, case, _options):
    path, names, body = case.operation.path, case.path_parameters or {}, case.body
    if "/volumecontent/" in path:
        names["id"] = real("volume")
        case.headers["Authorization"] = f"Bearer {REAL['volume']['token']}"
    # It learns names from replies, and every sandbox here needs this template.
    for fields in (names, body if isinstance(body, dict) else {}):
        for name in {"id", "name", "target"} & set(fields):
            if any(word in str(fields[name]) for word in TINY):
                fields[name] = real("template")
    if DICE.random() < 0.25:
        return
    for kind in KINDS:
        for name in {"id", "name"} & set(names):
            if f"/{kind}" in path:
                names[name] = real(kind)
    if "build" in names:
        names["build"] = REAL["template"]["build"]
    if "team" in names:
        names["team"] = "other"
    if path.endswith("/sandboxes") and isinstance(body, dict):
        body["templateID"] = "tiny"
        # An image would conflict with the template, and each new size is a boot.
        for field in ("image", "cpuCount", "memoryMB", "diskSizeMB"):
            body.pop(field, None)


@schemathesis.hook
def after_call(_context, case, reply):
    STATUSES[reply.status_code] += 1
    with open(os.environ["STATUSES"], "w") as file:
        print(dict(sorted(STATUSES.items())), file=file)
    if reply.status_code == 201 and case.operation.path.endswith(("/sandboxes", "/fork")):
        for sandbox in API.get(f"{URL}/v2/sandboxes").json():
            if sandbox["sandboxID"] != REAL.get("sandbox", {}).get("sandboxID"):
                API.delete(f"{URL}/sandboxes/{sandbox['sandboxID']}")


schemathesis.serializer.alias("application/x-tar", "application/octet-stream")
