import { Processor, WorkerHost } from '@nestjs/bullmq';
import { NestFactory } from '@nestjs/core';
import { Idempotent, IdempotencyModule, jobKey } from 'nestjs-idempotency-keys';
import { MemoryStore } from 'nestjs-idempotency-keys/testing';
import { moduleOf } from '../support/app.js';

describe('a BullMQ processor', () => {
  @Processor('charges')
  class OnMethod extends WorkerHost {
    @Idempotent()
    async process() {}
  }

  @Idempotent()
  @Processor('charges')
  class OnClass extends WorkerHost {
    async process() {}
  }

  test.each([OnMethod, OnClass])('with the decorator stops the app: %p', async (provider) => {
    // No data source, which would go on connecting after the start has failed.
    const imports = [IdempotencyModule.forRoot({ store: new MemoryStore() })];
    const root = moduleOf({ imports, providers: [provider] });
    const start = NestFactory.createApplicationContext(root, {
      logger: false,
      abortOnError: false,
    });
    await expect(start).rejects.toThrow('run(jobKey(job), work)');
  });

  test("jobKey() refuses a job's data in place of the job", () => {
    expect(() => jobKey({ id: '1', amount: 5 })).toThrow('needs a BullMQ job');
  });
});
