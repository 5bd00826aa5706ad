"""Real libraries that were used before the fork. Each script runs in an interpreter of its own."""

import contextlib
import glob
import os
import shutil
import subprocess
import tempfile
import textwrap
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.support.events import eventually
from tests.support.processes import linux_only, run_script

pytestmark = linux_only

SCRIPT = """
import os, warnings
import numpy as np
from stoker import DataLoader, StokerWarning
ADDRESS = os.environ["ADDRESS"]

class Rows:
    def __init__(self):
{setup}
        assert self[3] == 3

    def __len__(self):
        return 48

    def __getitem__(self, index):
        {imports}
        return int({read})

if __name__ == "__main__":
    loader = DataLoader(Rows(), 4, num_workers=2)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", StokerWarning)
        for _ in range(2):
            assert [n for batch in loader for n in batch.tolist()] == list(range(48))
    assert loader.dataset[5] == 5
    said = [w for w in caught if w.category is StokerWarning]
    print(loader.stats().workers, loader.stats().start_method, len(said))
"""
FORKED, SPAWNED, IN_PROCESS = "2 fork 0", "2 spawn 1", "0 none 1"
NUMBERS = "np.arange(48).reshape(-1, 1) + np.zeros(3000, int)"

# Each has its import, its set-up, the expression that reads a row, and the outcome.
LIBRARIES = {
    "requests": (
        "import requests",
        "self.client = requests.Session(); self.client.trust_env = False",
        'self.client.get(f"{ADDRESS}/{index}").text',
        FORKED,
    ),
    "httpx2": (
        "import httpx2",
        "self.client = httpx2.Client(trust_env=False)",
        'self.client.get(f"{ADDRESS}/{index}").text',
        FORKED,
    ),
    "pycurl": (
        "import pycurl",
        'self.client = pycurl.Curl(); self.client.setopt(pycurl.PROXY, "")',
        'self.client.setopt(pycurl.URL, f"{ADDRESS}/{index}") or self.client.perform_rs()',
        FORKED,
    ),
    "boto3": (
        "import boto3",
        'self.client = boto3.client("s3", region_name="us-east-1", endpoint_url=ADDRESS)',
        'self.client.get_object(Bucket="bucket", Key=str(index))["Body"].read()',
        FORKED,
    ),
    "s3fs": (
        "import s3fs",
        "self.files = s3fs.S3FileSystem(endpoint_url=ADDRESS)",
        'self.files.cat_file(f"bucket/{index}")',
        SPAWNED,
    ),
    "netCDF4": (
        "import netCDF4",
        f"""
        with netCDF4.Dataset("rows.nc", "w", format="NETCDF3_64BIT_OFFSET") as file:
            file.createDimension("row", 48), file.createDimension("cell", 3000)
            file.createVariable("rows", "i4", ("row", "cell"))[:] = {NUMBERS}
        self.file = netCDF4.Dataset("rows.nc", "r+")
        """,
        'self.file["rows"][index].mean()',
        FORKED,
    ),
    "rasterio": (
        "import rasterio",
        f"""
        with rasterio.open("rows.tif", "w", "GTiff", 3000, 48, 1, dtype="int32") as file:
            file.write({NUMBERS}, 1)
        self.file = rasterio.open("rows.tif", "r+")
        """,
        "self.file.read(1, window=((index, index + 1), (0, 3000))).mean()",
        FORKED,
    ),
    "jax": ("import jax.numpy as jnp", "", "jnp.full((256, 256), index).mean()", SPAWNED),
    "polars": (
        "import polars as pl",
        'self.table = pl.DataFrame({"key": [n % 48 for n in range(4800)]})',
        'self.table.group_by("key").len().sort("key")["key"][index]',
        SPAWNED,
    ),
    "numba": (
        "import numba",
        "self.total = numba.njit(parallel=True)(lambda values: values.sum())",
        "self.total(np.full(1000, index)) // 1000",
        SPAWNED,
    ),
    "xarray, zarr, dask": (
        "import xarray",
        f'xarray.Dataset({{"rows": (("row", "cell"), {NUMBERS})}}).to_zarr("rows.zarr")',
        'xarray.open_zarr("rows.zarr")["rows"].chunk(row=8)[index].values[0]',
        SPAWNED,
    ),
    "tensorstore": (
        "import tensorstore",
        f"""
        where = {{"driver": "zarr", "kvstore": "file://" + os.path.abspath("rows")}}
        self.rows = tensorstore.open(where, create=True, dtype="int64", shape=[48, 3000]).result()
        self.rows.write({NUMBERS}).result()
        """,
        "self.rows[index, 0].read().result()",
        SPAWNED,
    ),
    "duckdb": (
        "import duckdb",
        "self.database = duckdb.connect()",
        'self.database.execute("select ?", [index]).fetchone()[0]',
        FORKED,
    ),
}
DATABASES = {
    "psycopg2": (
        "import psycopg2",
        'self.database = psycopg2.connect(host=ADDRESS, user="reader", dbname="postgres")',
        '(rows := self.database.cursor()).execute("select %s", [index]) or rows.fetchone()[0]',
        IN_PROCESS,
    ),
    "SQLAlchemy": (
        "import sqlalchemy",
        """
        url = f"postgresql+psycopg2://reader@/postgres?host={ADDRESS}"
        self.engine = sqlalchemy.create_engine(url)
        """,
        '[(c := self.engine.connect()).scalar(sqlalchemy.text(f"select {index}")), c.close()][0]',
        FORKED,
    ),
}


class Store(BaseHTTPRequestHandler):
    """Just enough of HTTP and S3: an object holds its own name."""

    protocol_version = "HTTP/1.1"

    def answer(self):
        body = self.path.partition("?")[0].rpartition("/")[2].encode()
        head = b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n" % len(body)
        self.wfile.write(head + body * (self.command == "GET"))

    do_GET = do_HEAD = answer


@pytest.fixture
def web_server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Store) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.fixture
def postgres():
    """A private server, on a socket in a folder of its own. It refuses to run as root."""
    programs = next(iter(glob.glob("/usr/lib/postgresql/*/bin")), None)
    if programs is None:
        pytest.skip("needs PostgreSQL")
    with tempfile.TemporaryDirectory() as home:
        user = {"user": "nobody"} if os.geteuid() == 0 else {}
        if user:
            shutil.chown(home, "nobody")
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL, "cwd": home, **user}
        create = [f"{programs}/initdb", "-N", "-A", "trust", "-U", "reader", "data"]
        subprocess.run(create, check=True, **quiet)
        serve = [f"{programs}/postgres", "-D", "data", "-k", home, "-h", ""]
        with subprocess.Popen(serve, **quiet) as server, contextlib.ExitStack() as stop:
            stop.callback(server.terminate)
            probe = [f"{programs}/pg_isready", "-h", home]
            assert eventually(lambda: not subprocess.run(probe, **quiet).returncode)
            yield home


def outcome(entry, address, directory):
    imports, setup, read, _ = entry
    setup = textwrap.indent(f"{imports}\n{textwrap.dedent(setup)}", " " * 8)
    source = SCRIPT.format(imports=imports, setup=setup, read=read)
    keys = {"AWS_ACCESS_KEY_ID": "dummy", "AWS_SECRET_ACCESS_KEY": "dummy"}
    env = {"ADDRESS": address, "AWS_EC2_METADATA_DISABLED": "true", **keys}
    return run_script(directory, source, env=env)[0].strip()


@pytest.mark.parametrize("name", LIBRARIES)
def test_a_library(name, web_server, tmp_path):
    assert outcome(LIBRARIES[name], web_server, tmp_path) == LIBRARIES[name][-1]


@pytest.mark.parametrize("name", DATABASES)
def test_a_database_client(name, postgres, tmp_path):
    assert outcome(DATABASES[name], postgres, tmp_path) == DATABASES[name][-1]
