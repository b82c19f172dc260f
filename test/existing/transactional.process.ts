// Both libraries patch or load in ways that Jest's sandbox does not allow, so each gets a process.
import assert from 'node:assert/strict';
import { BadRequestException, Controller, Inject, Injectable, Post, Query } from '@nestjs/common';
import { Idempotent } from 'nestjs-idempotency-keys';
import { DataSource } from 'typeorm';
import { startApp } from '../support/app.js';
import { Charge } from '../support/charge.entity.js';
import { expectOneTransaction } from './one-transaction.js';

const LIBRARIES = {
  async 'typeorm-transactional'() {
    const library = await import('typeorm-transactional');
    library.initializeTransactionalContext({ storageDriver: library.StorageDriver.AUTO });
    return {
      Transactional: library.Transactional,
      nested: { propagation: library.Propagation.NESTED },
      save: (app) => app.get(DataSource).getRepository(Charge).save({}),
      config: { setUp: (app) => void library.addTransactionalDataSource(app.get(DataSource)) },
    };
  },
  async '@nestjs-cls/transactional'() {
    const { ClsModule } = await import('nestjs-cls');
    const library = await import('@nestjs-cls/transactional');
    const { TransactionalAdapterTypeOrm } =
      await import('@nestjs-cls/transactional-adapter-typeorm');
    const adapter = new TransactionalAdapterTypeOrm({ dataSourceToken: DataSource });
    const plugins = [new library.ClsPluginTransactional({ adapter })];
    return {
      Transactional: library.Transactional,
      nested: library.Propagation.Nested,
      save: (app) => app.get(library.TransactionHost).tx.save(Charge, {}),
      config: { imports: [ClsModule.forRoot({ global: true, plugins })] },
    };
  },
};
const { Transactional, nested, save, config } = await LIBRARIES[process.argv[2]]();

@Injectable()
class Payments {
  @Transactional()
  async pay() {
    await save(t.app);
    await this.failAfterWriting().catch(() => {});
  }

  @Transactional(nested)
  async failAfterWriting() {
    await save(t.app);
    throw new Error('on purpose');
  }
}

@Controller()
class Routes {
  constructor(@Inject(Payments) private payments) {}

  @Post('service')
  @Idempotent()
  async service(@Query('fail') fail) {
    await Promise.all([this.payments.pay(), this.payments.pay()]);
    if (fail) throw new BadRequestException();
  }

  @Post('above')
  @Transactional()
  @Idempotent()
  above(@Query('fail') fail) {
    return this.writeTwice(fail);
  }

  @Post('below')
  @Idempotent()
  @Transactional()
  below(@Query('fail') fail) {
    return this.writeTwice(fail);
  }

  private async writeTwice(fail) {
    await save(t.app);
    await this.payments.pay();
    if (fail) throw new BadRequestException();
  }
}

const t = await startApp({ ...config, controllers: [Routes], providers: [Payments] });
for (const path of ['/service', '/above', '/below']) await expectOneTransaction(t, path, 2);
assert.equal(await t.records(), 2);
await t.close();
console.log('joined');
