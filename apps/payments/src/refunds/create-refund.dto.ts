import { IsAmount } from '../money.js';

export class CreateRefund {
  @IsAmount()
  amount!: number;
}
