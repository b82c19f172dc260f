import { randomInt } from 'node:crypto';
import { setTimeout as sleep } from 'node:timers/promises';
import {
  Body,
  ClassSerializerInterceptor,
  Controller,
  Post,
  UseInterceptors,
  ValidationPipe,
} from '@nestjs/common';
import { Exclude } from 'class-transformer';
import { IsIn, IsInt, Min } from 'class-validator';
import { delay } from 'rxjs';
import { Column, DataSource, Entity, PrimaryGeneratedColumn } from 'typeorm';
import { Payment } from './payment.entity.js';
import { Protected } from './protection.js';

const ACCOUNTS = 10_000;
const READS = 10;
const SLOW_COMMIT_MS = 50;

@Entity('accounts')
export class Account {
  @PrimaryGeneratedColumn() id: number;
  @Column('int') balance: number;
  @Column('text') @Exclude() secret: string;
}

class CreatePayment {
  @IsInt() @Min(1) amount: number;
  @IsIn(['EUR', 'USD']) currency: string;
}

const slowInterceptor = {
  intercept: (_context, next) => next.handle().pipe(delay(SLOW_COMMIT_MS)),
};

const anyAccount = () => ({ id: 1 + randomInt(ACCOUNTS) });

/** Routes that do more than one save. */
@Controller()
export class ShopController {
  constructor(private readonly dataSource: DataSource) {}

  async onModuleInit() {
    await this.dataSource.query(`
      INSERT INTO accounts (balance, secret) SELECT 0, 'secret' FROM generate_series(1, ${ACCOUNTS});
      ANALYZE accounts;
      CREATE TABLE slow_payments (LIKE payments INCLUDING ALL);
      CREATE FUNCTION dawdle() RETURNS trigger LANGUAGE plpgsql
        AS 'BEGIN PERFORM pg_sleep(${SLOW_COMMIT_MS / 1000}); RETURN NULL; END';
      CREATE CONSTRAINT TRIGGER dawdle AFTER INSERT ON slow_payments INITIALLY DEFERRED
        FOR EACH ROW EXECUTE FUNCTION dawdle()`);
  }

  @Post('realistic')
  @Protected()
  @UseInterceptors(ClassSerializerInterceptor)
  realistic(@Body(new ValidationPipe({ whitelist: true })) { amount, currency }: CreatePayment) {
    return this.dataSource.transaction(async (manager) => {
      const lock = { mode: 'pessimistic_write' } as const;
      const account = await manager.findOneOrFail(Account, { where: anyAccount(), lock });
      account.balance += amount;
      await manager.save(account);
      const payment = await manager.save(Payment, { amount, currency });
      const fee = await manager.save(Payment, { amount: 1, currency });
      return { account, payment, fee };
    });
  }

  @Post('read-then-slow')
  @Protected()
  async readThenSlow(@Body() body) {
    await this.read();
    await sleep(body.waitMs);
    return this.pay(body);
  }

  @Post('reads')
  @Protected()
  async reads(@Body() body) {
    for (let i = 0; i < READS; i++) await this.read();
    return this.pay(body);
  }

  @Post('slow-interceptor')
  @Protected()
  @UseInterceptors(slowInterceptor)
  slowInterceptor(@Body() body) {
    return this.pay(body);
  }

  @Post('slow-trigger')
  @Protected()
  async slowTrigger(@Body() { amount, currency }) {
    const insert = 'INSERT INTO slow_payments (amount, currency) VALUES ($1, $2) RETURNING *';
    return (await this.dataSource.query(insert, [amount, currency]))[0];
  }

  private read() {
    return this.dataSource.manager.findOneByOrFail(Account, anyAccount());
  }

  private pay({ amount, currency }) {
    return this.dataSource.manager.save(Payment, { amount, currency });
  }
}
