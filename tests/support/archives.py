"""Zip archives of test directories."""

import zipfile

JUNK = b"\0\5\x16\7junk"


def write_zip_archive(directory, path, prefix="", junk_names=()):
    """Zip `directory` under `prefix`, and add a member with `JUNK` for each of `junk_names`."""
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for member in sorted(directory.rglob("*")):
            archive.write(member, f"{prefix}{member.relative_to(directory)}")
        for name in junk_names:
            archive.writestr(name, JUNK)
    return path
