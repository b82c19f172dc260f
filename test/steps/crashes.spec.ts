import { fork } from 'node:child_process';
import { once } from 'node:events';
import pg from 'pg';
import { newKey, send } from '../support/http-client.js';
import { IS_LONG } from '../support/long-form.js';
import { closeApps, oneApp } from '../support/suite.js';
import { TcpProxy } from '../support/tcp-proxy.js';
import { until } from '../support/waiting.js';
import { BOUNDARIES, expectToResume, rowsOf, threeSteps } from './three-steps.js';

const headers = { host: 'api.test' };

const children = [];
let t;
beforeAll(async () => void (t = await oneApp()));
afterAll(() => (children.forEach((child) => child.kill('SIGKILL')), closeApps()));

/** Starts a process, and resolves when each key's request has stopped where that key says. */
async function stopInProcess(keys, route?) {
  const argument = JSON.stringify({ database: t.database, route });
  const child = fork('build/test/steps/app.process.js', [argument], { execArgv: [] });
  children.push(child);
  const [url] = await once(child, 'message');
  const messages = [];
  child.on('message', (message) => messages.push(message));
  const answers = keys.map((key) => send(`${url}/run`, { key, headers }).catch((error) => error));
  await until(() => messages.filter(({ hasStopped }) => hasStopped).length === keys.length);
  const sentBy = (key) =>
    messages.flatMap((message) => (message.key === key && message.stepKey) || []);
  return { child, answers, sentBy };
}

const unlocked = () => until(async () => (await t.locks()) === 0);

describe('kill -9', () => {
  let doomed;
  beforeAll(async () => {
    doomed = await stopInProcess(BOUNDARIES.map(({ when, commit }) => `${when} ${commit}`));
    doomed.child.kill('SIGKILL');
    await Promise.all(doomed.answers);
    await unlocked();
  });

  test.each(BOUNDARIES)('just $when $commit', async (boundary) => {
    const key = `${boundary.when} ${boundary.commit}`;
    await expectToResume(t, key, boundary, doomed.sentBy(key));
  });
});

describe('a connection that is cut', () => {
  let proxy, behindProxy, holder;
  beforeAll(async () => {
    proxy = await TcpProxy.start(t.database.url);
    behindProxy = await oneApp({ database: { ...t.database, url: proxy.url } });
    holder = new pg.Client(t.database.directUrl);
    await holder.connect();
    // Commit number 0 waits for the lock on `gate`, inside Postgres, however its COMMIT was sent.
    await t.sql(`
        CREATE TABLE gate (); CREATE SEQUENCE commits MINVALUE -100 START 1;
        CREATE FUNCTION hold() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
          IF current_setting('test.is_counted', true) = 'yes' THEN RETURN NULL; END IF;
          PERFORM set_config('test.is_counted', 'yes', true);
          PERFORM set_config(name, '0', true) FROM pg_settings WHERE name = 'client_connection_check_interval';
          IF nextval('commits') = 0 THEN LOCK gate; END IF;
          RETURN NULL;
        END $$;
        CREATE CONSTRAINT TRIGGER hold AFTER INSERT OR UPDATE OR DELETE ON idempotency_steps
          INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION hold()`);
  });
  afterAll(async () => {
    await Promise.all([holder.end(), behindProxy.close()]);
    await proxy.stop();
  });

  // The middle step and the answer have one commit of each kind.
  const boundaries = BOUNDARIES.filter(({ commit }) => IS_LONG || /step 2|answer/.test(commit));

  test.each(boundaries)('just $when $commit', async (boundary) => {
    const [key, sent] = [newKey(), []];
    behindProxy.script.handler = threeSteps((_, __, stepKey) => sent.push(stepKey));
    await holder.query(`SELECT setval('commits', ${-boundary.index}, false); BEGIN; LOCK gate`);
    const answer = behindProxy.post('/run', { key, headers });
    const waiter = `SELECT pid FROM pg_locks WHERE relation = 'gate'::regclass AND NOT granted
        AND ${holder.processID} = ANY(pg_blocking_pids(pid))`;
    const { pid } = await until(async () => (await t.sql(waiter))[0]);
    proxy.cutAll();
    if (boundary.when === 'before') {
      await t.sql('SELECT pg_terminate_backend($1)', [pid]);
      await until(async () => (await t.sql(waiter)).length === 0);
    }
    await holder.query('COMMIT');
    expect((await answer).status).toBe(503);
    await unlocked();
    await expectToResume(t, key, boundary, sent);
  });
});

describe('a frozen owner', () => {
  const points = [
    'before the start of step 1',
    'in step 2',
    'before the end of step 2',
    'after the end of step 2',
    'before the answer',
  ];

  async function wakeAfterOthers(name, route, loseLocks) {
    const keys = points.map((point) => `${name} ${point}`);
    const { child, answers } = await stopInProcess(keys, route);
    child.kill('SIGSTOP');
    await loseLocks();
    await unlocked();
    t.script.handler = threeSteps();
    for (const key of keys) expect((await t.post('/run', { key, headers })).status).toBe(201);
    const state = () =>
      Promise.all([
        t.sql('TABLE idempotency_keys ORDER BY key'),
        t.sql('TABLE idempotency_steps'),
        ...keys.map((key) => rowsOf(t, key)),
      ]);
    const finished = await state();
    expect(finished.slice(2).map((rows) => rows.length)).toEqual(keys.map(() => 4));

    child.kill('SIGCONT');
    child.send('go on');
    expect((await Promise.all(answers)).map(({ status }) => status)).toEqual(keys.map(() => 503));
    await unlocked();
    expect(await state()).toEqual(finished);
  }

  test('loses its keys after timeoutMs, and changes nothing when it wakes after another has finished', () =>
    wakeAfterOthers('late', { timeoutMs: 4000 }, () => {}));

  test('that has lost its connections and has time left changes nothing either', () =>
    wakeAfterOthers('cut off', {}, () =>
      t.sql(`SELECT pg_terminate_backend(pid) FROM pg_locks JOIN pg_database d ON d.oid = database
               WHERE locktype = 'advisory' AND datname = current_database()`),
    ));
});
