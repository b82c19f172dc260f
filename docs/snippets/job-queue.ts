import { Injectable, Logger, Module, type OnModuleDestroy } from '@nestjs/common';
import { IdempotencyService } from 'nestjs-idempotency-keys';
import PgBoss from 'pg-boss';
import { DataSource } from 'typeorm';

export async function createQueues(boss: PgBoss): Promise<void> {
  const retries = { retryLimit: 10, retryDelay: 5, retryBackoff: true, expireInSeconds: 120 };
  for (const name of ['invoices', 'reports']) {
    await boss.createQueue(`${name}-failed`);
    await boss.createQueue(name, { name, ...retries, deadLetter: `${name}-failed` });
  }
}

@Injectable()
export class JobQueue implements OnModuleDestroy {
  constructor(
    private readonly boss: PgBoss,
    private readonly dataSource: DataSource,
    private readonly idempotency: IdempotencyService,
  ) {}

  async add(queue: string, data: object): Promise<void> {
    // Through the data source, the job's INSERT is part of the request's transaction.
    const executeSql: PgBoss.Db['executeSql'] = async (sql, values) => ({
      rows: await this.dataSource.query<unknown[]>(sql, values),
    });
    const id = await this.boss.send(queue, data, { db: { executeSql } });
    if (!id) throw new Error(`The queue ${queue} does not exist.`);
  }

  async work<T>(queue: string, handler: (data: T) => Promise<unknown>): Promise<void> {
    await this.boss.work<T>(queue, async ([job]) => {
      await this.idempotency.run({ consumer: queue, key: job.id }, () => handler(job.data));
    });
  }

  onModuleDestroy(): Promise<void> {
    return this.boss.stop();
  }
}

function startBoss(): Promise<PgBoss> {
  const boss = new PgBoss({ connectionString: process.env.DATABASE_URL, max: 2 });
  boss.on('error', (error) => Logger.error(error.message, 'Jobs'));
  return boss.start();
}

@Module({
  providers: [JobQueue, { provide: PgBoss, useFactory: startBoss }],
  exports: [JobQueue, PgBoss],
})
export class JobsModule {}
