"""The cluster's etcd."""

from services import ETCD, Service, fetch


class Etcd(Service):
    url = f"http://{ETCD}:2379"

    def __init__(self, folder):
        command = f"etcd --listen-client-urls {self.url} --advertise-client-urls {self.url}"
        super().__init__(folder, command, lambda: "true" in (fetch(f"{self.url}/health") or ""))

    def metric(self, *parts):
        lines = fetch(f"{self.url}/metrics").splitlines()
        return sum(
            float(line.split()[-1])
            for line in lines
            if all(part in line for part in parts) and line[0] != "#"
        )

    def requests(self):
        """Transactions and reads so far."""
        return [
            int(self.metric("grpc_server_started_total", f'method="{name}"')) for name in ["Txn", "Range"]
        ]
