"""A batched and pipelined warmer, as a baseline. Usage: warm.py DATABASE_URL REDIS_URL IDS_FILE COUNT"""

import sys

import psycopg2
import redis

QUERY = """SELECT id, row_to_json(p)::text
           FROM (SELECT id, name, price, stock, description FROM product WHERE id = ANY(%s::bigint[])) p"""
BATCH = 1000

database_url, redis_url, ids_file, count = sys.argv[1:]
with open(ids_file) as lines:
    ids = sorted(int(line) for line, _ in zip(lines, range(int(count))))
cursor = psycopg2.connect(database_url).cursor()
pipeline = redis.Redis.from_url(redis_url).pipeline(transaction=False)
for start in range(0, len(ids), BATCH):
    cursor.execute(QUERY, (ids[start : start + BATCH],))
    for key, value in cursor:
        pipeline.execute_command("SET", f"product:{key}", value, "EX", 600)
    pipeline.execute()
