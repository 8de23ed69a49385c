"""The reader of tables, in delimited text or in workbooks, that annotation files and descriptor files share."""
