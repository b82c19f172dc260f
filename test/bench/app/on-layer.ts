// The plain route on the data layer that LAYER names. Like save(), it inserts in a transaction.
import { randomUUID } from 'node:crypto';
import { Body, Controller, Module, Post } from '@nestjs/common';
import { NestFactory } from '@nestjs/core';
import { ADAPTERS, TABLES } from '../../layers/adapters.js';
import { GaugesController } from './gauges.controller.js';
import { Protected } from './protection.js';

const { DATABASE_URL, LAYER, PORT, PROTECTION } = process.env;

const { db, options, pool } = await ADAPTERS[LAYER](DATABASE_URL, 10);
const raw = pool ?? options.dataSource;
// The pool stays open while the other contender takes its turn.
(pool ?? raw.driver.master).options.idleTimeoutMillis = 0;
await raw.query(`${TABLES};
  CREATE VIEW payments AS SELECT FROM charges;
  CREATE VIEW slow_payments AS SELECT WHERE false`);

const imports = [];
if (PROTECTION === 'postgres') {
  const { IdempotencyModule } = await import('nestjs-idempotency-keys');
  imports.push(IdempotencyModule.forRoot({ ...options, clientId: 'merchant', prune: false }));
}

@Controller()
class PaymentsController {
  @Post('payments')
  @Protected()
  async pay(@Body() { amount, currency }) {
    const id = randomUUID();
    await db.transaction((inner) => inner.insert(id, amount));
    return { id, amount, currency };
  }
}

@Module({ imports, controllers: [PaymentsController, GaugesController] })
class AppModule {}

const app = await NestFactory.create(AppModule, { logger: ['error', 'warn'] });
await app.listen(PORT, '127.0.0.1');
