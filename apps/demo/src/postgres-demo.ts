import { issueApiKey } from '../../payments/src/merchants/add-merchant.js';
import { post, type Answer, type Call } from './api-client.js';
import { SampleProcess } from './sample-process.js';
import { countAnswers, countRows, report } from './scoreboard.js';
import { fiveTries, payment } from './tries.js';

const ONCE = { charges: 1, payments: 1 };

export async function runPostgresDemo(databaseUrl: string): Promise<void> {
  const apiKey = await issueApiKey(databaseUrl, 'Demo shop');
  const pay = (key: string, changes?: object): Call => ({ ...payment(key, changes), apiKey });
  const count = async (key: string, answers: Answer[]): Promise<Record<string, number>> => ({
    ...countAnswers(answers),
    ...(await countRows(databaseUrl, key)),
  });
  const samples = await Promise.all(
    [1, 2].map(() => SampleProcess.start({ DATABASE_URL: databaseUrl })),
  );
  const [first, second] = samples;

  try {
    const keyed = await fiveTries(first.origin, pay('keyed'));
    report('Five tries with one key', await count('keyed', keyed), {
      '201 new': 1,
      '201 replayed': 4,
      ...ONCE,
    });

    const bare = await fiveTries(first.origin, { ...pay('bare'), path: '/unprotected/payments' });
    report('Five tries, unprotected', await count('bare', bare), {
      '201 new': 5,
      charges: 5,
      payments: 5,
    });

    const reused = await post(first.origin, pay('keyed', { amount: 5000 }));
    report('The first key again, with another amount', await count('keyed', [reused]), {
      '422 refused': 1,
      ...ONCE,
    });

    const storm = await Promise.all(
      Array.from({ length: 50 }, (_, index) => post(samples[index % 2].origin, pay('storm'))),
    );
    report('50 duplicates at once, over two processes', await count('storm', storm), {
      '201 new': 1,
      '201 replayed': 49,
      ...ONCE,
    });

    await first.dieDuring(pay('crash'));
    report('kill -9 after the charge, before the commit', await count('crash', []), {
      charges: 1,
      payments: 0,
    });

    const retry = await post(second.origin, pay('crash'));
    report('The retry, on the other process', await count('crash', [retry]), {
      '201 new': 1,
      ...ONCE,
    });
  } finally {
    await Promise.all(samples.map(({ server }) => server.stop()));
  }
}
