"""The cluster's S3 server."""

import json
import subprocess

from services import S3, Service


class Bucket(Service):
    def __init__(self, folder):
        identity = {
            "name": "test",
            "credentials": [{"accessKey": "id", "secretKey": "key"}],
            "actions": ["Admin"],
        }
        (folder.parent / "s3.json").write_text(json.dumps({"identities": [identity]}))
        command = f"weed server -dir . -ip {S3} -s3 -s3.config ../s3.json"
        volumes = "-master.volumeSizeLimitMB 512 -volume.max 32 -volume.minFreeSpace 1GiB"
        super().__init__(folder, f"{command} {volumes}", self.takes_objects)

    def takes_objects(self):
        def put(path):
            signed = [
                "--aws-sigv4",
                "aws:amz:us-east-1:s3",
                "-u",
                "id:key",
                "-H",
                "x-amz-content-sha256: UNSIGNED-PAYLOAD",
            ]
            command = ["curl", "-fs", "-m", "5", "-X", "PUT", *signed, f"http://{S3}:8333/{path}"]
            return (
                subprocess.run(
                    command + (["-d", "x" * 5000] if "/" in path else []), capture_output=True
                ).returncode
                == 0
            )

        put("airlock")
        return put("airlock/probe")
