import { Processor, WorkerHost } from '@nestjs/bullmq';
import { Idempotent, jobKey } from 'nestjs-idempotency-keys';
import { startApp } from '../../support/app.js';

export function jobTests() {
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
      await expect(startApp({ providers: [provider] })).rejects.toThrow('run(jobKey(job), work)');
    });

    test("jobKey() refuses a job's data in place of the job", () => {
      expect(() => jobKey({ id: '1', amount: 5 })).toThrow('needs a BullMQ job');
    });
  });
}
