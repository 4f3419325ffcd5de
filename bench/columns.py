"""The columns of an order, for the contenders that are told them."""

DUCKDB_COLUMNS = {
    "id": "BIGINT",
    "reference": "VARCHAR",
    "ordered_at": "VARCHAR",
    "status": "VARCHAR",
    "express": "BOOLEAN",
    "country": "VARCHAR",
    "customer": "STRUCT(id BIGINT, email VARCHAR, city VARCHAR)",
    "total": "DOUBLE",
    "note": "VARCHAR",
    "lines": "STRUCT(sku VARCHAR, quantity BIGINT, price DOUBLE)[]",
}

FOREBAY_COLUMNS = {
    **{name: kind.lower().replace("varchar", "string") for name, kind in DUCKDB_COLUMNS.items()},
    "customer": "struct<id:bigint,email:string,city:string>",
    "lines": "array<struct<sku:string,quantity:bigint,price:double>>",
}

#: What a count and a sum by time and country need.
WINDOWED_COLUMNS = {"ordered_at": "timestamp", "country": "string", "total": "decimal(18,2)"}
