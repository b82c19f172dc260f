import { HttpException, Scope, UnauthorizedException, UseGuards } from '@nestjs/common';
import { APP_FILTER, APP_GUARD } from '@nestjs/core';
import { RpcException } from '@nestjs/microservices';
import { throwError } from 'rxjs';
import { consumer, unreliableDatabase } from '../../support/scripted.consumer.js';
import { until } from '../../support/waiting.js';
import { FILTERS } from '../faults.js';

const guard = (canActivate) => UseGuards({ canActivate });
const throwing = (error) => () => Promise.reject(error);
const filters = [['does not exist', () => {}], ...Object.entries(FILTERS)];

export function guardTests(queue) {
  /** Sends one message for each of `endings`, which is how the guard ends when it first sees it. */
  async function consumeWith(endings, filter, scope) {
    const seen = new Set();
    const canActivate = (host) => {
      const { amount } = host.switchToRpc().getData();
      return seen.has(amount) || (seen.add(amount), endings[amount]());
    };
    const billing = consumer({ scope, decorators: [guard(canActivate), filter] });
    const t = await queue.consume([billing], { server: { prefetchCount: 0 } });
    for (const amount of endings.keys()) await queue.publish(`m${amount}`, { data: { amount } });
    return t;
  }

  const refusals = [
    () => false,
    throwing(new RpcException('No')),
    throwing(new UnauthorizedException()),
    () => throwError(() => new HttpException('No', 402)),
  ];
  const faults = [
    throwing(new Error('The auth service is down')),
    throwing('text'),
    throwing(Object.assign(new Error("An SDK's error"), { status: 401, statusCode: 401 })),
    throwing(new HttpException('Later', 503)),
    throwing(new HttpException('Too many', 429)),
  ];

  describe.each([
    ...filters.map(([name, filter]) => [name, Scope.DEFAULT, filter]),
    ['wraps', Scope.REQUEST, FILTERS.wraps],
  ])('behind a filter that %s (scope %d)', (_, scope, filter) => {
    test('false, an RpcException and a 4xx refuse the message', async () => {
      const t = await consumeWith(refusals, filter, scope);
      expect((await queue.answered(4)).sort()).toEqual([0, 1, 2, 3].map((n) => `drop m${n}`));
      expect(t.deadLetters.map(({ reason }) => reason)).toEqual(
        Array(4).fill('A guard refused the message.'),
      );
    });

    test('after any other error the message is tried again', async () => {
      const t = await consumeWith(faults, filter, scope);
      await until(async () => t.deadLetters.length > 0 || (await t.charges()) === faults.length);
      expect(t.deadLetters).toEqual([]);
    });
  });

  test('a guard that requeues by hand and says no gets the message again', async () => {
    let calls = 0;
    const requeue = (it) => (it.getChannelRef().nack(it.getMessage()), false);
    const canActivate = (host) => ++calls > 1 || requeue(host.switchToRpc().getContext());
    await queue.consume([consumer({ decorators: [guard(canActivate)] })]);
    await queue.publish('m1');
    expect(await queue.answered(2)).toEqual(['requeue m1', 'ack m1']);
  });

  test('a global guard that refuses an undecorated handler too makes one dead letter', async () => {
    const caught = [];
    const providers = [
      { provide: APP_GUARD, useValue: { canActivate: throwing(new UnauthorizedException()) } },
      {
        provide: APP_FILTER,
        useValue: { catch: (error) => (caught.push(error), throwError(() => error)) },
      },
    ];
    const both = [consumer(), consumer({ name: 'Plain', options: null })];
    const t = await queue.consume(both, { providers, hybrid: { inheritAppConfig: true } });
    await queue.publish('m1');
    expect([await queue.answered(1), t.deadLetters.length]).toEqual([['drop m1'], 1]);
    expect(caught).toEqual(Array(2).fill(expect.any(UnauthorizedException)));
  });

  test('a refusal does not count if the outage ends before the guard does', async () => {
    const { database, proxy } = await unreliableDatabase();
    let calls = 0;
    const refuse = () => (++calls === 2 && proxy.accept(), false);
    const canActivate = () => t.dataSource.query('SELECT 1').then(() => true, refuse);
    const t = await queue.consume([consumer({ decorators: [guard(canActivate)] })], { database });
    proxy.refuse();
    await queue.publish('m1');
    expect([await queue.answered(1), calls]).toEqual([['ack m1'], 2]);
  });

  test.each([
    ['lets the error through', (error) => Promise.reject(error)],
    ['takes the error for a 401', throwing(new UnauthorizedException())],
  ])('Postgres is away, and a guard %s: all 50 messages wait', async (_, onError) => {
    const { database, proxy } = await unreliableDatabase();
    let calls = 0;
    const canActivate = () => (calls++, t.dataSource.query('SELECT 1').then(() => true, onError));
    const decorators = [guard(canActivate), FILTERS.wraps];
    const t = await queue.consume([consumer({ decorators, options: { maxAttempts: 1 } })], {
      database,
      server: { prefetchCount: 0 },
    });
    proxy.refuse();
    for (let id = 0; id < 50; id++) await queue.publish(`m${id}`);
    await until(() => calls > 51 || queue.answers.length > 0);
    proxy.accept();
    await queue.answered(50);
    expect([await t.charges(), t.deadLetters]).toEqual([50, []]);
  });
}
