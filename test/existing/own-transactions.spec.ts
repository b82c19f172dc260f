import {
  BadRequestException,
  Controller,
  Inject,
  Injectable,
  Post,
  Req,
  Scope,
  UseGuards,
  UseInterceptors,
} from '@nestjs/common';
import { APP_INTERCEPTOR } from '@nestjs/core';
import { AnyFilesInterceptor } from '@nestjs/platform-express';
import { getDataSourceToken, InjectRepository, TypeOrmModule } from '@nestjs/typeorm';
import { IdempotencyModule, Idempotent } from 'nestjs-idempotency-keys';
import { catchError, from, lastValueFrom, mergeMap, tap } from 'rxjs';
import { DataSource } from 'typeorm';
import { logs, startApp } from '../support/app.js';
import { Charge } from '../support/charge.entity.js';
import { createDatabase } from '../support/database.js';
import { handMade } from '../support/hand-made.js';
import { multipart, newKey } from '../support/http-client.js';
import { closeApps, oneApp } from '../support/suite.js';
import { expectOneTransaction } from './one-transaction.js';

afterEach(closeApps);

const STYLES = {
  callback: (dataSource, request, next) =>
    from(
      dataSource.transaction(
        (manager) => ((request.manager = manager), lastValueFrom(next.handle())),
      ),
    ),
  'hand-made': (dataSource, request, next) =>
    from(
      handMade(
        dataSource,
        ({ manager }) => ((request.manager = manager), lastValueFrom(next.handle())),
      ),
    ),
  async 'unawaited commit'(dataSource, request, next) {
    const runner = dataSource.createQueryRunner();
    await runner.startTransaction();
    request.manager = runner.manager;
    return next.handle().pipe(
      tap(() => void runner.commitTransaction().then(() => runner.release())),
      catchError((error) =>
        from(runner.rollbackTransaction().then(() => runner.release())).pipe(
          mergeMap(() => Promise.reject(error)),
        ),
      ),
    );
  },
};

describe.each(Object.keys(STYLES))("an app's own transaction interceptor, %s", (style) => {
  @Injectable()
  class Transaction {
    constructor(@Inject(DataSource) private dataSource) {}
    intercept(context, next) {
      return STYLES[style](this.dataSource, context.switchToHttp().getRequest(), next);
    }
  }

  class Writer {
    constructor(@InjectRepository(Charge) private charges) {}
    async write({ manager, query }) {
      await manager.save(Charge, {});
      await this.charges.save({});
      if (query.fail) throw new BadRequestException();
    }
  }

  @Controller('local')
  class Local extends Writer {
    @Post('above') @UseInterceptors(Transaction) @Idempotent() above(@Req() request) {
      return this.write(request);
    }
    @Post('below') @Idempotent() @UseInterceptors(Transaction) below(@Req() request) {
      return this.write(request);
    }
  }

  @UseInterceptors(Transaction)
  @Controller('class')
  class OnClass extends Writer {
    @Post() @Idempotent() create(@Req() request) {
      return this.write(request);
    }
  }

  @Controller('global')
  class Plain extends Writer {
    @Post() @Idempotent() create(@Req() request) {
      return this.write(request);
    }
    @Post('upload') @Idempotent() @UseInterceptors(AnyFilesInterceptor()) upload(@Req() request) {
      return this.write(request);
    }
  }

  test('on the method, in either order, or on the class', async () => {
    const t = await oneApp({ controllers: [Local, OnClass] });
    for (const path of ['/local/above', '/local/below', '/class'])
      await expectOneTransaction(t, path, 2);
  });

  test.each([
    ['APP_INTERCEPTOR', { providers: [{ provide: APP_INTERCEPTOR, useClass: Transaction }] }],
    [
      'request-scoped',
      { providers: [{ provide: APP_INTERCEPTOR, useClass: Transaction, scope: Scope.REQUEST }] },
    ],
    [
      'useGlobalInterceptors()',
      { setUp: (app) => app.useGlobalInterceptors(new Transaction(app.get(DataSource))) },
    ],
  ])('global: %s, on an upload too', async (_, config) => {
    const t = await oneApp({ controllers: [Plain], ...config });
    await expectOneTransaction(t, '/global', 2);
    await expectOneTransaction(t, '/global/upload', 2, await multipart({}, { file: 'content' }));
  });
});

test("a request-scoped provider's runner joins, though it was made and connected earlier", async () => {
  const runners = [];
  const provider = {
    provide: 'runner',
    scope: Scope.REQUEST,
    inject: [DataSource],
    async useFactory(dataSource) {
      const runner = dataSource.createQueryRunner();
      await runner.connect();
      return runners.push(runner) && runner;
    },
  };
  @Controller()
  class Scoped {
    constructor(@Inject('runner') private runner) {}
    @Post('scoped')
    @Idempotent()
    async create(@Req() { query }) {
      await this.runner.manager.save(Charge, {});
      if (query.fail) throw new BadRequestException();
    }
  }
  await expectOneTransaction(
    await oneApp({ controllers: [Scoped], providers: [provider] }),
    '/scoped',
    1,
  );
  await Promise.all(runners.map((runner) => runner.release()));
});

test('an interceptor that loses the async context does not let the writes escape', async () => {
  const queue = [];
  const worker = setInterval(() => queue.shift()?.(), 1);
  const bulkhead = {
    intercept: (_, next) => new Promise((resolve) => queue.push(() => resolve(next.handle()))),
  };
  const t = await oneApp({ decorators: [UseInterceptors(bulkhead)] });
  t.script.handler = ({ charges, request }) =>
    charges.save({}).then(() => request.query.fail && Promise.reject(new BadRequestException()));
  await expectOneTransaction(t, '/run', 1).finally(() => clearInterval(worker));
});

describe('what cannot be joined is an error, not a second commit', () => {
  test('a transaction that a guard opened', async () => {
    let runner;
    const opening = {
      canActivate: () =>
        (runner = t.dataSource.createQueryRunner()).startTransaction().then(() => true),
    };
    const t = await oneApp({ decorators: [UseGuards(opening)] });
    t.script.handler = () => runner.manager.save(Charge, {}).catch(() => 'caught');
    expect((await t.post('/run')).status).toBe(500);
    await runner.commitTransaction();
    await runner.release();
    expect([await t.charges(), logs.join()]).toEqual([
      0,
      expect.stringContaining('opened its transaction before the request'),
    ]);
  });

  test("a runner that a guard gave its tenant's search_path", async () => {
    let runner;
    const entering = {
      canActivate: () =>
        (runner = t.dataSource.createQueryRunner()).query('SET search_path TO public'),
    };
    const t = await oneApp({ decorators: [UseGuards(entering)] });
    t.script.handler = () => runner.manager.save(Charge, {}).catch(() => 'caught');
    expect([(await t.post('/run')).status, await t.charges()]).toEqual([500, 0]);
    expect(logs.join()).toContain('changed its session before the request');
    await runner.release();
  });

  test.each([
    ['', () => {}],
    [', after a new initialize()', (source) => source.destroy().then(() => source.initialize())],
  ])('a runner made before the app started%s', async (_, change) => {
    const provider = {
      provide: 'runner',
      inject: [DataSource],
      useFactory: (dataSource) => dataSource.createQueryRunner(),
    };
    const t = await oneApp({ providers: [provider] });
    await change(t.dataSource);
    t.script.handler = () => t.app.get('runner').query('INSERT INTO charges DEFAULT VALUES');
    expect((await t.post('/run')).status).toBe(500);
    expect([await t.charges(), logs.join()]).toEqual([
      0,
      expect.stringContaining('made before the app started'),
    ]);
  });
});

test.each(['name', 'instance'])(
  'a second data source, given by %s, is the one that is protected',
  async (by) => {
    @Controller()
    class Billing {
      constructor(@Inject(getDataSourceToken('billing')) private billing) {}
      @Post('billing')
      @Idempotent()
      async create(@Req() { query }) {
        await this.billing.manager.save(Charge, {});
        if (query.fail) throw new BadRequestException();
      }
    }
    const other = await createDatabase();
    const useFactory = (billing) => ({ dataSource: by === 'name' ? 'billing' : billing });
    const t = await startApp({
      typeorm: { name: 'billing' },
      imports: [TypeOrmModule.forRoot({ type: 'postgres', url: other.url })],
      module: IdempotencyModule.forRootAsync({
        inject: [getDataSourceToken('billing')],
        useFactory,
      }),
      controllers: [Billing],
    });
    await expectOneTransaction(t, '/billing', 1).finally(t.close);
  },
);

test('two apps in one process, with one controller class, do not meet', async () => {
  @Controller()
  class Shared {
    constructor(@InjectRepository(Charge) private charges) {}
    @Post('shared') @Idempotent() create() {
      return this.charges.save({});
    }
  }
  const one = await oneApp({ controllers: [Shared] });
  const two = await oneApp({ controllers: [Shared], options: { clientId: 'second' } });
  const key = newKey();
  for (const t of [one, two])
    expect(await t.post('/shared', { key })).toMatchObject({ status: 201, replayed: false });
  expect([
    await one.count(`idempotency_keys WHERE client_id = 'alice'`),
    await two.count(`idempotency_keys WHERE client_id = 'second'`),
  ]).toEqual([1, 1]);

  // From inside a request of the first, the second has no key and no transaction.
  one.script.handler = async ({ charges }) => {
    expect(() => two.idempotency.deriveKey('x')).toThrow('needs a key');
    await two.dataSource.manager.save(Charge, {});
    await two.idempotency.run({ clientId: 'c', key }, () => charges.save({}));
    throw new BadRequestException();
  };
  expect([(await one.post('/run')).status, await one.charges(), await two.charges()]).toEqual([
    400, 1, 2,
  ]);
});
