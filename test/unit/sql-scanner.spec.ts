import {
  scan,
  withoutRowLocks,
} from '../../libs/idempotency/src/postgres/safety-nets/sql-scanner.js';

test.each([
  ['SELECT "c"."id" FROM "charges" "c" WHERE (("c"."id" IN ($1)))', 'read'],
  ['select COUNT(1) from "for update"', 'read'],
  [`SELECT 'x; COMMIT', E'\\'; COMMIT', 'it''s; END' -- ; COMMIT`, 'read'],
  ['SELECT 1 /* a /* nested */ ; COMMIT */', 'read'],
  ['WITH a AS (SELECT 1)\r\nSELECT * FROM a;', 'read'],
  ['(VALUES (1)) UNION TABLE charges', 'read'],
  ['FETCH 100 FROM rows', 'read'],
  ['SELECT * FROM charges FOR NO KEY UPDATE', 'lock'],
  ['DECLARE rows CURSOR FOR SELECT * FROM charges FOR UPDATE', 'lock'],
  ['SELECT * INTO copy FROM charges', 'write'],
  ['SELECT 1; DELETE FROM charges', 'write'],
  ['WITH gone AS (DELETE FROM charges RETURNING *) SELECT * FROM gone', 'write'],
  ['EXPLAIN ANALYZE UPDATE charges SET amount = 1', 'write'],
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
  expect(scan(sql).kind).toBe(kind);
});

test.each([
  ['SELECT Round(billing.post_entry ($1))', ['round', 'post_entry']],
  [`SELECT "asAdmin"(), 'text()' FROM t`, ['asAdmin']],
  ['INSERT INTO public."charges"(amount) SELECT 1', []],
])('%s calls %j', (sql, calls) => {
  expect(scan(sql).calls).toEqual(calls);
});

test('a read loses its row locks and nothing else', () => {
  const read = `SELECT 'FOR UPDATE', "for share" FROM a, b`;
  expect(withoutRowLocks(`${read} FOR KEY SHARE OF "a", b SKIP LOCKED LIMIT 1`)).toBe(
    `${read}  LIMIT 1`,
  );
});
