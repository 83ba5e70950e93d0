"""Oversized input is rejected cheaply: the process has too little memory and CPU time to decode it."""

import subprocess
import sys

import pytest
from fixtures.unusual_images import encode_image, set_png_dimensions
from PIL import Image

RESOURCE_LIMITED_SCRIPT = """
import os, resource, sys
from PIL import Image
from sprompts.data.images import decode_image
from sprompts.errors import InvalidImageError
from sprompts.protocol.requests import parse_request

value = sys.stdin.buffer.read()
Image.init()
used_bytes = int(open("/proc/self/statm").read().split()[0]) * os.sysconf("SC_PAGE_SIZE")
resource.setrlimit(resource.RLIMIT_AS, (used_bytes + (128 << 20),) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (20, 20))
request = parse_request(value, [], "x")
try:
    print(request.error or decode_image(request.image, 224))
except InvalidImageError as error:
    print(error)
"""
MESSAGE_BYTES = 16 << 20


def create_png_header(width, height):
    return set_png_dimensions(encode_image(Image.new("RGB", (1, 1))), width, height)


def create_jpeg_with_repeated_scans():
    jpeg = encode_image(Image.new("L", (4000, 4000)), "JPEG", progressive=True)
    last_scan_start = jpeg[jpeg.rindex(b"\xff\xda") :][:12]
    return jpeg[:-2] + last_scan_start * (MESSAGE_BYTES // 12) + jpeg[-2:]


def create_request_with_combining_marks():
    combining_marks = "\u0301\u0316" * 10**6
    return f'{{"image":"AAAA","domain":"a{combining_marks}"}}'.encode()


@pytest.mark.skipif(sys.platform != "linux", reason="reads the process's memory size from /proc")
@pytest.mark.parametrize(
    ("create_value", "expected_error"),
    [
        pytest.param(lambda: bytes((64 << 20) + 1), "64 MiB", id="bytes"),
        pytest.param(lambda: create_png_header(9000, 9000), "80,000,000", id="pixels"),
        pytest.param(lambda: create_png_header(1, 80_000_000), "1,000,000 a side", id="side"),
        pytest.param(create_jpeg_with_repeated_scans, "500 scans", id="scans"),
        pytest.param(lambda: b'{"a":' + b"[" * 50_000, "depth limit", id="nesting"),
        pytest.param(lambda: b'{"a":[' + b"{}," * (MESSAGE_BYTES // 3) + b"{}]}", "100,000", id="values"),
        pytest.param(create_request_with_combining_marks, "is 500", id="name"),
    ],
)
def test_oversized_input_is_rejected_within_resource_limits(create_value, expected_error):
    command = [sys.executable, "-c", RESOURCE_LIMITED_SCRIPT]
    process = subprocess.run(command, input=create_value(), capture_output=True, timeout=200)
    assert expected_error in process.stdout.decode(), process.stderr.decode()
