"""Encoders of sentence pairs in each corpus format."""

import csv
import io
import json
import zipfile
from xml.etree import ElementTree

import pyarrow
import pyarrow.parquet

from ensemble_kd_jax.data import text


def encode_csv(rows, encoding="utf-8", **options):
    buffer = io.StringIO()
    csv.writer(buffer, **options).writerows(rows)
    return buffer.getvalue().encode(encoding)


def encode_json_lines(records, **options):
    return text.encode_lines(json.dumps(record, **options) for record in records)


def encode_parquet(records, schema=None, **options):
    buffer = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records, schema), buffer, **options)
    return buffer.getvalue()


def encode_tmx(records, encoding="utf-8"):
    root = ElementTree.Element("tmx", version="1.4")
    body = ElementTree.SubElement(root, "body")
    for record in records:
        unit = ElementTree.SubElement(body, "tu")
        for tag, sentence in record.items():
            ElementTree.SubElement(ElementTree.SubElement(unit, "tuv", {"xml:lang": tag}), "seg").text = sentence
    return ElementTree.tostring(root, encoding, xml_declaration=True)


def encode_zip(members, compression=zipfile.ZIP_DEFLATED):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", compression) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def encode_opus_zip(pairs):
    sources, targets = map(text.encode_lines, zip(*pairs, strict=True))
    other_names = ["README", "README.de", "LICENSE", "Books.de-en.ids", "Books.de-en.xml", "__MACOSX/._Books.de-en.de"]
    return encode_zip(dict.fromkeys(other_names, b"\xff") | {"Books.de-en.de": targets, "Books.de-en.en": sources})


def build_records(pairs, source="en", target="de"):
    return [{target: pair[1], source: pair[0]} for pair in pairs]


def nest_records(pairs):
    return [{"id": 7, "source": "web", "score": 0.5, "translation": record} for record in build_records(pairs)]
