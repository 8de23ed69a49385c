"""The choice of the dashboard's address."""

import socket
from urllib.error import HTTPError
from urllib.parse import urlsplit
from urllib.request import HTTPCookieProcessor, ProxyHandler, build_opener

import pytest

import dhbow
from dhbow.parallel import dashboard
from tests.support.commands import run_command


def test_dashboard_requires_its_token_at_the_chosen_address():
    with socket.create_server(("127.0.0.1", 0)) as placeholder:
        port = placeholder.getsockname()[1]
    with dhbow.cluster(workers=1, dashboard_address=f"localhost:{port}") as client:
        link = urlsplit(client.dashboard_link)
        assert link.netloc == f"localhost:{port}"
        opener = build_opener(ProxyHandler({}), HTTPCookieProcessor())
        for path in ("/status", "/status?token=guess", "/info/main/logs.html"):
            with pytest.raises(HTTPError, match="403"):
                opener.open(f"http://{link.netloc}{path}")
        assert b"Dask" in opener.open(client.dashboard_link).read()
    with dashboard.bind_dashboard_address(port) as listener:  # the cluster has released the port
        assert listener.port == port


@pytest.mark.parametrize("address", [0, "0", ":0", "127.0.0.1:0"])
def test_dashboard_address_defaults_to_loopback(address):
    with dashboard.bind_dashboard_address(address) as listener:
        assert [bound_socket.getsockname() for bound_socket in listener.sockets] == [("127.0.0.1", listener.port)]
        assert listener.link_host == "127.0.0.1"


@pytest.mark.parametrize(
    ("address", "bound_ip", "expected"),
    [("0.0.0.0:80", "0.0.0.0", "head"), ("[::]:80", "::", "head"), ("[::1]:80", "::1", "[::1]")],
)
def test_dashboard_link_has_a_host_that_a_browser_accepts(monkeypatch, address, bound_ip, expected):
    monkeypatch.setattr(socket, "gethostname", lambda: "head")
    host, port = dashboard._parse_address(address)
    assert (dashboard._format_link_host(host, bound_ip), port) == (expected, 80)


@pytest.mark.parametrize(
    "address", ["", "localhost", "localhost:", "localhost:http", "http://localhost:80", "::1:80", 65536, -1, True, 1.5]
)
def test_cluster_rejects_a_malformed_dashboard_address(address):
    with (
        pytest.raises(dhbow.InputError, match=r"`dashboard_address=.*` must be PORT or HOST:PORT"),
        dhbow.cluster(workers=1, dashboard_address=address),
    ):
        pass


def test_command_rejects_an_occupied_dashboard_port(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
        message = run_command("verify", tmp_path, "--workers", 1, "--dashboard-address", port, status=1).stderr
    assert f"Cannot listen on --dashboard-address {port}: " in message
    assert "Choose another port" in message


def test_command_rejects_a_dashboard_address_without_local_workers(tmp_path):
    command = ("verify", tmp_path, "--dashboard-address", 0)
    message = run_command(*command, status=1).stderr
    assert "--dashboard-address applies only to local workers. Pass --workers too." in message
    with socket.socket() as endpoint:
        endpoint.bind(("127.0.0.1", 0))
        scheduler = f"tcp://127.0.0.1:{endpoint.getsockname()[1]}"
        assert "has its own dashboard" in run_command(*command, "--scheduler", scheduler, status=1).stderr
