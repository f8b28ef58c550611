"""Items as both sides see them: schemas, fields, and columns with their form on the wire."""
