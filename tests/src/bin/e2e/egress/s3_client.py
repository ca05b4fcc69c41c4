"""Runs in a guest. It uses S3 and STS through boto3, with the sandbox's own variables."""

import glob
import io
import os
import sys
import zipfile
from collections.abc import Callable
from importlib import import_module
from typing import Any

ENDPOINT = f"https://aws.api.test:{os.environ['OLD']}"
KEY = "a folder//../é+%=.bin"


def unpack_wheels() -> None:
    """Botocore reads its models from files, and only two of its hundreds are needed."""
    for path in glob.glob("/wheels/*.whl"):
        if "/boto" not in path:
            sys.path.append(path)
            continue
        with zipfile.ZipFile(path) as wheel:
            for name in wheel.namelist():
                parts = name.split("/")
                if parts[1] != "data" or len(parts) == 3 or parts[2] in ("s3", "sts"):
                    wheel.extract(name, "/unpacked")
    sys.path.append("/unpacked")


def client(service: str, keys: dict[str, str] | None = None, **settings: Any) -> Any:
    settings["s3"] = {"addressing_style": "path", **settings.get("s3", {})}
    config = import_module("botocore.config").Config(read_timeout=600, **settings)
    boto3 = import_module("boto3")
    return boto3.client(service, "eu-west-1", endpoint_url=ENDPOINT, config=config, **(keys or {}))


def error_code(call: Callable[[], object]) -> str:
    try:
        call()
    except import_module("botocore.exceptions").ClientError as error:
        return str(error.response["Error"]["Code"])
    return "no error"


os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
unpack_wheels()
assert os.environ["AWS_ACCESS_KEY_ID"] == os.environ["AWS_SECRET_ACCESS_KEY"] == "airlock-secret-CLOUD"

no_checksum = {"request_checksum_calculation": "when_required"}
for s3 in (
    client("s3"),
    client("s3", s3={"payload_signing_enabled": False}, **no_checksum),
    client("s3", s3={"payload_signing_enabled": True}, **no_checksum),
):
    data = os.urandom(300_000)
    s3.put_object(Bucket="bucket", Key=KEY, Body=io.BytesIO(data), Metadata={"note": "two  spaces"})
    stored = s3.get_object(Bucket="bucket", Key=KEY, VersionId="a/b c+")
    assert (stored["ContentLength"], stored["Body"].read()) == (len(data), data)

assert client("sts").get_caller_identity()["UserId"] == "ASIATEMPORARY"

# Other keys pass the gateway untouched, which shows that the server judges signatures as boto3 makes them.
key_id, secret = sys.argv[1:]
own = client("sts", {"aws_access_key_id": key_id, "aws_secret_access_key": secret})
assert own.get_caller_identity()["UserId"] == key_id
wrong = client("s3", {"aws_access_key_id": key_id, "aws_secret_access_key": "wrong"})
assert error_code(lambda: wrong.get_object(Bucket="bucket", Key=KEY)) == "SignatureDoesNotMatch"
print("done")
