import { paymentTests } from './suite/payments.js';
import { abandonedTests } from './suite/abandoned.js';
import { refundTests } from './suite/refunds.js';
import { upgradeTests } from './suite/upgrade.js';
import { webhookTests } from './suite/webhook.js';

describe('payments', paymentTests);
describe('refunds', refundTests);
describe('the webhook', webhookTests);
describe('operations whose client never comes back', abandonedTests);
describe('an upgrade', upgradeTests);
