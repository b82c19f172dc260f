import { Controller, Get, Injectable, Post, RequestMethod, Sse } from '@nestjs/common';
import { NestFactory } from '@nestjs/core';
import { IdempotencyModule, Idempotent } from 'nestjs-idempotency-keys';
import { DataSource } from 'typeorm';
import { logger, moduleOf } from '../support/app.js';
import { closeApps, oneApp } from '../support/suite.js';

afterEach(closeApps);

async function start(metadata) {
  const app = await NestFactory.create(moduleOf(metadata), { logger, abortOnError: false });
  await app.init().finally(() => app.close());
}

describe('a bad option stops start-up, by name', () => {
  const shared = [
    ['clientId', ''],
    ['clientId', 5],
    ['key', 'Idempotency Key'],
    ['required', 'no'],
    ['fingerprint', 'body'],
    ['ttlMs', 0],
    ['ttlMs', '1000'],
    ['waitMs', -1],
    ['timeoutMs', Infinity],
    ['timeoutMs', 2 ** 31],
    ['isolationLevel', 'SERIALIZABLE; DROP TABLE charges'],
    ['storeIf', false],
    ['maxResponseBytes', NaN],
    ['ttl', 1000],
  ];
  const moduleOnly = [
    ['dataSource', {}],
    ['store', {}],
    ['prune', 'often'],
    ['prune', true],
    ['onOutcome', 'log'],
  ];

  test.each([...shared, ...moduleOnly])('%s: %p on the module', async (name, value) => {
    await expect(
      start({ imports: [IdempotencyModule.forRoot({ [name]: value })] }),
    ).rejects.toThrow(`"${name}"`);
  });

  test.each([...shared, ...moduleOnly])('%s: %p on the decorator', (name, value) => {
    expect(() => Idempotent({ [name]: value })(class Payments {})).toThrow(
      new RegExp(`Payments.*"${name}"`),
    );
  });
});

describe('a set-up that cannot be protected stops start-up', () => {
  const withModule = (metadata) => start({ imports: [IdempotencyModule.forRoot()], ...metadata });

  test('the decorator without the module', async () => {
    @Controller()
    class Payments {
      @Post() @Idempotent() create() {}
    }
    await expect(start({ controllers: [Payments] })).rejects.toThrow(
      'does not import IdempotencyModule.forRoot()',
    );
  });

  test('@Sse(), a GET route, a plain method, and a controller with nothing to protect', async () => {
    @Controller()
    class Events {
      @Sse() @Idempotent() stream() {}
    }
    @Idempotent()
    @Controller()
    class Posted {
      @Sse('x', { method: RequestMethod.POST }) stream() {}
    }
    @Controller()
    class Reader {
      @Idempotent() @Get() read() {}
    }
    @Controller()
    class Helper {
      @Idempotent() help() {}
    }
    @Idempotent()
    @Controller()
    class Empty {
      @Get() read() {}
    }
    for (const [controller, reason] of [
      [Events, /Events\.stream.*@Sse/],
      [Posted, /Posted\.stream.*@Sse/],
      [Reader, /Reader\.read.*GET/],
      [Helper, /Helper\.help.*run\(\)/],
      [Empty, /Empty.*no route/],
    ]) {
      await expect(withModule({ controllers: [controller] })).rejects.toThrow(reason);
    }
  });

  test('a provider, however it is provided', async () => {
    @Injectable()
    class Billing {
      @Idempotent() charge() {}
    }
    @Idempotent()
    @Injectable()
    class Whole {}
    await expect(withModule({ providers: [Billing] })).rejects.toThrow(/Billing\.charge.*run\(\)/);
    await expect(withModule({ providers: [Whole] })).rejects.toThrow(/Whole.*not a controller/);
    const late = {
      provide: 'billing',
      useFactory: () => new Promise((resolve) => setTimeout(resolve, 20, new Billing())),
    };
    await expect(oneApp({ providers: [late] })).rejects.toThrow('Billing.charge');
  });

  test('no data source, an unknown one, one that is not Postgres, one that is not initialized', async () => {
    const using = (dataSource) => start({ imports: [IdempotencyModule.forRoot({ dataSource })] });
    await expect(using(undefined)).rejects.toThrow('no TypeORM data source named "default"');
    await expect(using('billing')).rejects.toThrow('no TypeORM data source named "billing"');
    await expect(
      using(new DataSource({ type: 'mysql', database: 'shop', driver: { createPool() {} } })),
    ).rejects.toThrow('not mysql');
    await expect(using(new DataSource({ type: 'postgres' }))).rejects.toThrow(
      'must be initialized',
    );
  });

  test('the module twice', async () => {
    const imports = [IdempotencyModule.forRoot(), IdempotencyModule.forRoot({ waitMs: 1 })];
    await expect(start({ imports })).rejects.toThrow('once');
  });
});
