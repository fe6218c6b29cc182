"""A reader for Common Crawl's WET files, which hold the plain text of web pages.

llmtrain train data.train=crawl/ run.plugins=examples/wet_reader.py data.format=wet
"""

import llmtrain


@llmtrain.register("reader", "wet")
def read_wet(file):
    """Yield the text of each page.

    `file` is binary, and already decompressed. A record is a version line, headers, a blank line and a body.
    """
    while line := file.readline():
        if line.isspace():
            continue
        if not line.startswith(b"WARC/"):
            raise ValueError(f"expected a WARC record at byte {file.tell() - len(line)}")
        headers = read_headers(file)
        length = int(headers["content-length"])
        body = file.read(length)
        if len(body) < length:
            raise ValueError("the last record is truncated")
        if headers["warc-type"] == "conversion":  # Other record types hold crawl metadata.
            yield body.decode(errors="replace")


def read_headers(file):
    headers = {}
    while line := file.readline().strip():
        name, _, value = line.decode(errors="replace").partition(":")
        headers[name.lower()] = value.strip()
    return headers
