"""Other tools' formats, one module each."""

# For each `export --format`, the module here that has its `convert` and `write`.
EXPORTERS = {
    "operatorbench": "operatorbench",
    "tritonbench": "tritonbench",
    "backendbench": "backendbench",
    "tunableop": "tunableop",
    "csv": "spreadsheet",
    "script": "script",
    "kernelbench": "kernelbench",
}
