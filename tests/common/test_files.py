from pathlib import Path

from fedgant.common.files import open_to_overwrite


def overwrite(path, content):
    with open_to_overwrite(path) as file:
        file.write(content)
        file.truncate()


def test_a_file_that_is_written_over_leaves_nothing_of_itself():
    (path := Path("diff")).write_bytes(b"a long diff")
    inode = path.stat().st_ino
    overwrite(path, b"short")
    assert (path.read_bytes(), path.stat().st_ino) == (b"short", inode)


def test_a_backup_made_of_hard_links_is_not_written_over():
    (path := Path("diff")).write_bytes(b"old")
    Path("backup").hardlink_to(path)
    overwrite(path, b"new")
    assert (path.read_bytes(), Path("backup").read_bytes()) == (b"new", b"old")
