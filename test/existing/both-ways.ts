import { logs } from '../support/app.js';
import { Charge } from '../support/charge.entity.js';
import { useApp } from '../support/suite.js';
import { Account, Line, Order } from './shop.entities.js';

export const fail = () => Promise.reject(new Error('on purpose'));
export const swallow = () => {};
export const FOR_UPDATE = { mode: 'pessimistic_write' };

/** What a caller can tell of an error: its SQLSTATE, or else its message. */
export const causeOf = (error) => error.code ?? error.message;

/** The accounts `a` and `b` hold 100 each, and the other tables are empty. */
const RESET = `
  DELETE FROM lines; DELETE FROM orders; DELETE FROM charges; DELETE FROM accounts;
  SELECT setval('charges_id_seq', 1, false), setval('lines_id_seq', 1, false);
  INSERT INTO accounts VALUES ('a'), ('b')`;

// Generated ids are left out, because parallel branches draw them in any order.
const ROWS = `SELECT
  (SELECT json_object_agg(id, balance ORDER BY id) FROM accounts) AS accounts,
  ARRAY(SELECT concat_ws(' ', reference, nullif(amount, 0)) FROM charges ORDER BY 1) AS charges,
  ARRAY(SELECT concat_ws(' ', id, state, CASE WHEN "deletedAt" IS NOT NULL THEN 'deleted' END)
        FROM orders ORDER BY 1) AS orders,
  ARRAY(SELECT concat_ws(' ', "orderId", product) FROM lines ORDER BY 1) AS lines`;

const expectSuccess = ({ status }) => expect(status === 201 || logs.join('\n')).toBe(true);

/** An app that runs one handler on an undecorated route and on a decorated one, from the same rows. */
export function useBothWays(config = {}) {
  const entities = [Charge, Account, Order, Line];
  const t = useApp({ ...config, typeorm: { entities, ...config.typeorm } });
  const rows = async () => (await t.sql(ROWS))[0];

  async function play(path, handler, { setUp = '', settled } = {}) {
    await t.sql(`${RESET}; ${setUp}`);
    logs.length = t.script.runs = 0;
    const accounts = t.dataSource.getRepository(Account);
    const orders = t.dataSource.getRepository(Order);
    t.script.handler = async (tools) => ({ result: await handler({ ...tools, accounts, orders }) });
    const { status, json } = await t.post(path);
    await settled?.();
    return { status, result: json.result, ...(await rows()) };
  }
  const plain = (handler, options) => play('/plain', handler, options);
  const decorated = (handler, options) => play('/run', handler, options);

  /** Expects a success with the same result and rows both ways, and resolves to them. */
  async function same(handler, options) {
    const without = await plain(handler, options);
    expectSuccess(without);
    const under = await decorated(handler, options);
    expectSuccess(under);
    expect(under).toEqual(without);
    return without;
  }

  /** Expects the decorated request to fail as a whole, and the log to say why. */
  async function refused(handler, reason, options) {
    expect(await decorated(handler, options)).toMatchObject({
      status: 500,
      accounts: { a: 100, b: 100 },
      charges: [],
      orders: [],
    });
    expect(logs.join()).toMatch(reason);
  }

  /** Adds a TypeORM subscriber until the end of the test. */
  const added = [];
  const subscribe = (subscriber) => {
    added.push(subscriber);
    t.dataSource.subscribers.push(subscriber);
  };
  afterEach(() => {
    const { subscribers } = t.dataSource;
    for (const subscriber of added.splice(0))
      subscribers.splice(subscribers.indexOf(subscriber), 1);
  });

  return { t, rows, plain, decorated, same, refused, subscribe };
}
