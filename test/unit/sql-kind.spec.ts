import { changesSession, sqlKind } from '../../libs/idempotency/src/transaction/sql-kind.js';

test.each([
  ['SELECT "c"."id" FROM "charges" "c" WHERE (("c"."id" IN ($1)))', 'read'],
  ['select COUNT(1) from "for update"', 'read'],
  [`SELECT 'x; COMMIT', E'\\'; COMMIT' -- ; COMMIT`, 'read'],
  ['SELECT * FROM charges FOR NO KEY UPDATE', 'lock'],
  ['SELECT post_entry($1)', 'write'],
  ['SELECT "post_entry"($1)', 'write'],
  ['SELECT 1; DELETE FROM charges', 'write'],
  ['WITH gone AS (DELETE FROM charges RETURNING *) SELECT * FROM gone', 'write'],
  ['DO $x$ BEGIN PERFORM 1; END $x$', 'write'],
  ['UPDATE charges SET amount = CASE WHEN true THEN 1 END;', 'write'],
  ['ROLLBACK TO SAVEPOINT mine', 'write'],
  ['rollback work to mine', 'write'],
  ['/* now */ commit', 'control'],
  ['START\nTRANSACTION', 'control'],
  [`UPDATE charges SET reference = $1 || $2; END`, 'control'],
  ['ROLLBACK AND CHAIN', 'control'],
])('%s is a %s', (sql, kind) => {
  expect(sqlKind(sql)).toBe(kind);
});

test.each([
  ['SET search_path TO tenant', true],
  ['select 1;\r\nset session role tenant', true],
  [`SELECT set_config('app.tenant', $1, FALSE)`, true],
  ['SELECT pg_try_advisory_lock(1)', true],
  ['SET  LOCAL search_path TO tenant', false],
  ['SET CONSTRAINTS ALL DEFERRED', false],
  [`SELECT set_config('app.tenant', $1, true)`, false],
  ['SELECT pg_advisory_xact_lock(1)', false],
  ['UPDATE charges\nSET amount = 1', false],
])('%j outlasts its transaction: %p', (sql, outlasts) => {
  expect(changesSession(sql)).toBe(outlasts);
});
