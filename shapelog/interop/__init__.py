"""Other tools' formats, one module each."""

# For each `export --format`, the module here that has what `exporting` asks for.
EXPORTERS = {
    "operatorbench": "operatorbench",
    "tritonbench": "tritonbench",
    "backendbench": "backendbench",
    "tunableop": "tunableop",
    "csv": "spreadsheet",
    "script": "script",
    "kernelbench": "kernelbench",
    "flashinfer": "flashinfer",
    "sol-execbench": "sol_execbench",
}
