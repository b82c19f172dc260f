import { sqlKind } from '../../libs/idempotency/src/postgres/safety-nets/sql-kind.js';

test.each([
  ['SELECT "c"."id" FROM "charges" "c" WHERE (("c"."id" IN ($1)))', 'read'],
  ['select COUNT(1) from "for update"', 'read'],
  [`SELECT 'x; COMMIT', E'\\'; COMMIT' -- ; COMMIT`, 'read'],
  ['SELECT * FROM charges FOR NO KEY UPDATE', 'lock'],
  ['SELECT COUNT(DISTINCT("c"."id")) FROM "charges" "c"', 'read'],
  [`SELECT date_trunc('day', now()), ROUND(SUM(amount)) FROM charges`, 'read'],
  ['SELECT round(post_entry($1))', 'write'],
  ['SELECT billing.round($1)', 'write'],
  ['SELECT next_round($1)', 'write'],
  ['SELECT * INTO copy FROM charges', 'write'],
  ['SELECT post_entry($1)', 'write'],
  ['SELECT * FROM post_entry ($1)', 'write'],
  ['SELECT "post_entry"($1)', 'write'],
  ['SELECT 1; DELETE FROM charges', 'write'],
  ['WITH gone AS (DELETE FROM charges RETURNING *) SELECT * FROM gone', 'write'],
  ['DO $x$ BEGIN PERFORM 1; END $x$', 'write'],
  ['UPDATE charges SET amount = CASE WHEN true THEN 1 END;', 'write'],
  ['ROLLBACK TO SAVEPOINT mine', 'savepoint'],
  ['rollback work to mine', 'savepoint'],
  ['SET LOCAL search_path TO tenant', 'setting'],
  ['/* now */ commit', 'control'],
  ['START\nTRANSACTION', 'control'],
  [`UPDATE charges SET reference = $1 || $2; END`, 'control'],
  ['ROLLBACK AND CHAIN', 'control'],
])('%s is a %s', (sql, kind) => {
  expect(sqlKind(sql)).toBe(kind);
});
