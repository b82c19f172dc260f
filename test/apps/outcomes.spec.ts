import { BadRequestException, HttpException, UsePipes } from '@nestjs/common';
import { metrics } from '@opentelemetry/api';
import { MeterProvider, MetricReader } from '@opentelemetry/sdk-metrics';
import { withAuditLog, withMetrics } from '../../docs/snippets/observability.js';
import { ANY_PLATFORM, logs } from '../support/app.js';
import { closeApps, oneApp, useApp } from '../support/suite.js';
import { gate, sleep, until } from '../support/waiting.js';

const SECRET = 'card-4242';
const request = { key: 'k', body: { amount: 5, card: SECRET } };

afterEach(closeApps);

/** Sends a duplicate while the first request is held in its handler. Each answer is a promise. */
async function overlap(t) {
  const held = gate();
  t.script.handler = () => held.pass();
  const first = t.post('/run', request);
  await held.reached;
  return { first, duplicate: t.post('/run', request), open: held.open };
}

describe.each(ANY_PLATFORM)('onOutcome on %s', (platform) => {
  let arrivals = 0;
  const pipe = {
    transform(value) {
      if (value?.invalid) throw new BadRequestException();
      return value;
    },
  };
  const t = useApp({
    platform,
    decorators: [UsePipes(pipe)],
    route: { fingerprint: (context) => (arrivals++, context.getArgByIndex(0).body) },
    options: { waitMs: 30_000 },
  });
  const ofRequest = { source: 'http', operation: 'Scripted.run', clientId: 'alice', key: 'k' };

  test('executed, replayed and mismatched: one outcome for each request', async () => {
    await t.post('/run', request);
    await t.post('/run', request);
    await t.post('/run', { ...request, body: {} });
    await t.post('/plain');
    expect(t.outcomes).toMatchObject([
      {
        ...ofRequest,
        type: 'executed',
        status: 201,
        stored: true,
        waitedMs: 0,
        error: undefined,
      },
      { ...ofRequest, type: 'replayed', status: 201, stored: false, waitedMs: 0 },
      {
        ...ofRequest,
        type: 'mismatched',
        status: 422,
        error: { code: 'idempotency_key_reused' },
      },
    ]);
    expect(t.outcomes[1].context.switchToHttp().getRequest().user).toEqual({ id: 'alice' });
  });

  test('waited, with the wait as part of the duration', async () => {
    const [startedAt, before] = [performance.now(), arrivals];
    const { first, duplicate, open } = await overlap(t);
    await until(() => arrivals === before + 2);
    await sleep(100);
    open();
    await Promise.all([first, duplicate]);
    const [executed, waited] = t.outcomes;
    expect(t.outcomes.map(({ type }) => type)).toEqual(['executed', 'waited']);
    expect(executed.durationMs).toBeGreaterThan(95);
    expect(waited.waitedMs).toBeGreaterThan(95);
    expect(waited.durationMs).toBeGreaterThanOrEqual(waited.waitedMs);
    expect(waited.durationMs).toBeLessThan(performance.now() - startedAt);
  });

  test('conflicted, after the whole wait', async () => {
    const impatient = await oneApp({ platform, options: { waitMs: 100 } });
    const { first, duplicate, open } = await overlap(impatient);
    await duplicate;
    open();
    await first;
    expect(impatient.outcomes).toMatchObject([
      { ...ofRequest, type: 'conflicted', status: 409, stored: false },
      { type: 'executed' },
    ]);
    expect(impatient.outcomes[0].waitedMs).toBeGreaterThan(95);
  });

  test.each([
    [new Error('broken'), 500, true],
    [new HttpException('declined', 402), 402, true],
    [new HttpException('later', 429), 429, false],
  ])('failed: %s', async (error, status, stored) => {
    t.script.handler = () => Promise.reject(error);
    await t.post('/run', request);
    expect(t.outcomes).toMatchObject([{ ...ofRequest, type: 'failed', status, stored }]);
    expect(t.outcomes[0].error).toBe(error);
  });

  test('failed, when a pipe rejects the body', async () => {
    await t.post('/run', { key: 'k', body: { invalid: true } });
    expect(t.outcomes).toMatchObject([{ type: 'failed', status: 400, stored: false }]);
  });

  test('failed, once, when the handler ends after timeoutMs', async () => {
    const hasty = await oneApp({ platform, options: { timeoutMs: 1000 } });
    const held = gate();
    hasty.script.handler = () => held.pass();
    await hasty.post('/run', request);
    held.open();
    await hasty.close();
    expect(hasty.outcomes).toMatchObject([{ status: 503, stored: false, type: 'failed' }]);
  });

  test.each([
    [{ key: null }, 400, 'idempotency_key_missing'],
    [{ client: null }, 500, 'idempotency_client_missing'],
  ])('refused: %j', async (changes, status, code) => {
    await t.post('/run', { ...request, ...changes });
    expect(t.outcomes).toMatchObject([{ type: 'refused', status, stored: false, error: { code } }]);
  });

  test('run() reports too, with no status', async () => {
    const address = { clientId: 'alice', key: 'k' };
    await t.idempotency.run(address, () => Promise.reject(new Error())).catch(() => {});
    await t.idempotency.run(address, () => 1);
    await t.idempotency.run(address, () => 1);
    const ofRun = { ...address, source: 'run', operation: 'run', status: undefined };
    expect(t.outcomes).toMatchObject(
      ['failed', 'executed', 'replayed'].map((type) => ({ ...ofRun, type })),
    );
  });
});

describe('the hook cannot affect a request', () => {
  let hook;
  const t = useApp({ options: { onOutcome: (outcome) => hook(outcome) } });
  const broken = new Error('two\nlines');

  test.each([
    [
      'throws',
      () => {
        throw broken;
      },
      2,
    ],
    ['rejects', () => Promise.reject(broken), 2],
    ['never finishes', () => new Promise(() => {}), 0],
  ])('when it %s', async (_, behaviour, logged) => {
    hook = behaviour;
    const answers = [await t.post('/run', request), await t.post('/run', request)];
    expect(answers).toMatchObject([{ status: 201 }, { status: 201, replayed: true }]);
    expect(await t.charges()).toBe(1);
    const line = 'onOutcome failed: "two\\nlines" Idempotency';
    expect(logs.map((entry) => entry.replace(/ +/g, ' '))).toEqual(Array(logged).fill(line));
  });

  test('its writes are its own, even after a rollback', async () => {
    let written;
    hook = () => (written = t.dataSource.query('INSERT INTO charges (amount) VALUES (99)'));
    t.script.handler = ({ charges }) => charges.save({}).then(() => Promise.reject(broken));
    await t.post('/run', request);
    await written;
    expect(await t.sql('SELECT amount FROM charges')).toEqual([{ amount: 99 }]);
  });
});

describe('logs', () => {
  const t = useApp({ options: { maxResponseBytes: 500 } });

  test('hold no body, whatever goes wrong', async () => {
    const failures = [
      () => SECRET.repeat(100),
      async ({ dataSource }) => {
        await dataSource.query('COMMIT', [SECRET]).catch(() => {});
        return SECRET;
      },
      ({ dataSource }) =>
        dataSource.query('SELECT pg_terminate_backend(pg_backend_pid()), $1::text', [SECRET]),
      async ({ dataSource }) => {
        await dataSource.query('ALTER TABLE idempotency_keys ADD CHECK (false) NOT VALID');
        return SECRET;
      },
    ];
    for (const handler of failures) {
      t.script.handler = handler;
      const before = logs.length;
      expect((await t.post('/run', { body: request.body })).status).toBeGreaterThanOrEqual(500);
      expect(logs.length).toBeGreaterThan(before);
    }
    expect(logs.join('\n')).not.toMatch(
      new RegExp(`${SECRET}|${Buffer.from(SECRET).toString('hex')}`),
    );
  });

  test('say how many keys pruning removed, and nothing when it removed none', async () => {
    for (const key of ['a', 'b']) await t.idempotency.run({ clientId: 1, key, ttlMs: 1 }, () => 1);
    await sleep(10);
    await t.idempotency.prune();
    await t.idempotency.prune();
    expect(logs).toEqual(['Pruned 2 expired keys Idempotency']);
  });
});

describe('recipes', () => {
  test('OpenTelemetry gets a series for each outcome, in seconds', async () => {
    const reader = new (class extends MetricReader {
      async onForceFlush() {}
      async onShutdown() {}
    })();
    metrics.setGlobalMeterProvider(new MeterProvider({ readers: [reader] }));
    const t = await oneApp({ module: withMetrics(), route: { waitMs: 100 } });
    const { first, duplicate, open } = await overlap(t);
    await duplicate;
    open();
    await first;
    await Promise.all([t.post('/run', request), t.post('/run', request)]);

    const [duration, wait] = (await reader.collect()).resourceMetrics.scopeMetrics[0].metrics;
    const counts = duration.dataPoints.map(({ attributes, value }) => [attributes, value.count]);
    const route = { source: 'http', operation: 'Scripted.run' };
    expect(counts).toEqual([
      [{ ...route, outcome: 'conflicted' }, 1],
      [{ ...route, outcome: 'executed' }, 1],
      [{ ...route, outcome: 'replayed' }, 2],
    ]);
    expect(wait.dataPoints).toMatchObject([{ attributes: { outcome: 'conflicted' } }]);
    expect(wait.dataPoints[0].value.sum).toBeGreaterThan(0.09);
    expect(wait.dataPoints[0].value.sum).toBeLessThan(60);
  });

  test('the audit log sees a replay', async () => {
    const t = await oneApp({ module: withAuditLog() });
    await t.post('/run', request);
    await t.post('/run', request);
    expect(logs.at(-1)).toBe(
      '{"type":"replayed","operation":"Scripted.run","clientId":"alice","key":"k","status":201} Audit',
    );
  });
});
