"""Opening of a file as a table."""

from dhbow.ingest.tables.base import Table
from dhbow.ingest.tables.delimited import DelimitedTable, rank_delimiters
from dhbow.ingest.tables.text_blocks import TextFile

WORKBOOK_EXTENSIONS = (".ods", ".xls", ".xlsb", ".xlsm", ".xlsx")
LOCK_FILE_PREFIX = "~$"  # of the file that Excel keeps beside an open workbook

_WORKBOOK_SIGNATURES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")  # a ZIP archive, and the compound file of Excel 97 to 2003


def open_tables(file: TextFile) -> list[Table]:
    """Return the tables that a file may be: one for each sheet of a workbook, or for each plausible delimiter."""
    if file.starts_with(_WORKBOOK_SIGNATURES):
        # Deferred, because few jobs read a workbook.
        from dhbow.ingest.tables.workbook import read_worksheets

        return list(read_worksheets(file.path))
    return [DelimitedTable(file, delimiter) for delimiter in rank_delimiters(file)]
